//! The election of a leader through a Kubernetes Lease, whose holder is its address for workers.
//!
//! Every write is conditional on the version read, so each term has one holder. No two clocks are
//! compared: a Lease has expired once it has been seen unchanged for its duration.
//!
//! A worker obeys one coordinator at a time and never goes back to an older term, so two that think
//! they lead corrupt nothing. So an API server that is down need stop nothing: a standby that hears
//! the leader leaves an expired Lease alone, and a leader that cannot renew steps down only if its
//! standby has left it, which may mean that it has a successor.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use baton_coordinator::{Coordinator, CoordinatorStatus, Office};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, ObjectMeta, PostParams};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

const DURATION: Duration = Duration::from_secs(5);
/// The time between looks while there is a leader, which renews the Lease at each.
const SETTLED: Duration = Duration::from_secs(1);
/// And while there is none.
const UNSETTLED: Duration = Duration::from_millis(200);
/// How long the API server has for one look.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Election {
    leases: Api<Lease>,
    name: String,
    own: String,
    /// The term that this process won. A Lease in its name with another is a dead process's.
    won: Option<u64>,
    /// The most changes of holder that it has seen, so that terms go on rising if the Lease is emptied.
    transitions: i32,
    /// The Lease's version, and since when it has had that.
    seen: (Option<String>, Instant),
}

/// What a coordinator wants of one look.
#[derive(Clone, Copy, PartialEq)]
enum Wish {
    Lead,
    /// Only if nobody else has for a whole duration.
    LeadIfNeeded,
    Follow,
    Resign,
}

impl Election {
    /// Finds the API server as `kubectl` would, or else as a pod does.
    pub async fn open(name: &str, own: SocketAddr) -> Result<Self> {
        let client = kube::Client::try_default().await.context("--lease needs Kubernetes")?;
        let (leases, seen) = (Api::default_namespaced(client), (None, Instant::now()));
        Ok(Self {
            leases,
            name: name.into(),
            own: own.to_string(),
            won: None,
            transitions: 0,
            seen,
        })
    }

    /// Keeps the coordinator in the office that the Lease gives it. In a drain it hands the Lease over
    /// as soon as it has a standby.
    pub async fn run(
        &mut self,
        coordinator: &Coordinator,
        drain: &CancellationToken,
    ) -> Infallible {
        let (status, mut due) = (coordinator.handle().status(), Instant::now());
        let (mut has_resigned, mut office, mut trouble) = (false, None, String::new());
        // Whether it had a standby at its last look that succeeded, and when that was.
        let mut last = (false, Instant::now());
        loop {
            sleep(UNSETTLED).await;
            let CoordinatorStatus { leads, follows, .. } = status.borrow().coordinator;
            let wish = match (drain.is_cancelled(), self.won.is_some()) {
                (true, true) if !has_resigned && coordinator.has_standby() => Wish::Resign,
                (_, false) if follows => Wish::Follow,
                (true, false) => Wish::LeadIfNeeded,
                _ => Wish::Lead,
            };
            if due > Instant::now() && (leads || follows) && wish != Wish::Resign {
                continue;
            }
            due = Instant::now() + SETTLED;
            let found = match self.look(wish).await {
                Ok(found) => {
                    has_resigned |= wish == Wish::Resign;
                    (last, trouble) = ((coordinator.has_standby(), Instant::now()), String::new());
                    found
                }
                Err(error) => {
                    if std::mem::replace(&mut trouble, error.to_string()) != trouble {
                        tracing::warn!("cannot use the Lease {}: {trouble}", self.name);
                    }
                    if !last.0 || coordinator.has_standby() || last.1.elapsed() < DURATION {
                        continue;
                    }
                    self.won = None;
                    Office::Standby { leader: None }
                }
            };
            if office.replace(found.clone()).as_ref() != Some(&found) {
                announce(&found);
                coordinator.appoint(found);
            }
        }
    }

    /// Gives the Lease up if it holds it, which spares the next coordinator a wait.
    pub async fn leave(mut self) {
        if self.won.is_some() {
            drop(self.look(Wish::Resign).await);
        }
    }

    async fn look(&mut self, wish: Wish) -> Result<Office> {
        let settled = async {
            loop {
                match self.settle(wish).await {
                    // Another has written first.
                    Err(kube::Error::Api(status)) if status.code == 409 => {}
                    outcome => return outcome,
                }
            }
        };
        Ok(timeout(PATIENCE, settled).await.context("the API server does not answer")??)
    }

    async fn settle(&mut self, wish: Wish) -> kube::Result<Office> {
        let (post, now) = (PostParams::default(), Some(MicroTime(Timestamp::now())));
        let mut lease = match self.leases.get_opt(&self.name).await? {
            Some(lease) => lease,
            None => {
                let metadata = ObjectMeta { name: Some(self.name.clone()), ..Default::default() };
                self.leases.create(&post, &Lease { metadata, spec: None }).await?
            }
        };
        if self.seen.0 != lease.metadata.resource_version {
            self.seen = (lease.metadata.resource_version.clone(), Instant::now());
        }
        let (old, expired) =
            (lease.spec.take().unwrap_or_default(), self.seen.1.elapsed() > DURATION);
        let count = old.lease_transitions.unwrap_or(0);
        self.transitions = self.transitions.max(count);
        let holder = old.holder_identity.clone().filter(|holder| !holder.is_empty());
        let holds = holder.as_ref() == Some(&self.own) && self.won == Some(term(&lease, count));
        let other = holder.filter(|holder| *holder != self.own);
        let takes = match wish {
            Wish::Lead => expired || other.is_none(),
            Wish::LeadIfNeeded => expired,
            Wish::Follow | Wish::Resign => false,
        };
        let spec = match wish {
            Wish::Resign if holds => LeaseSpec { holder_identity: None, ..old },
            _ if holds => LeaseSpec { renew_time: now, ..old },
            _ if takes => LeaseSpec {
                holder_identity: Some(self.own.clone()),
                lease_duration_seconds: Some(DURATION.as_secs() as i32),
                lease_transitions: Some(self.transitions + 1),
                acquire_time: now.clone(),
                renew_time: now,
                ..LeaseSpec::default()
            },
            _ => {
                self.won = None;
                return Ok(Office::Standby { leader: other });
            }
        };
        let held = spec.holder_identity.as_ref().and(spec.lease_transitions);
        let won = held.map(|count| term(&lease, count));
        self.leases.replace(&self.name, &post, &Lease { spec: Some(spec), ..lease }).await?;
        (self.won, self.transitions) = (won, self.transitions.max(held.unwrap_or(0)));
        Ok(won.map_or(Office::Standby { leader: None }, |term| Office::Leader { term }))
    }
}

/// It goes on rising even if the Lease is deleted and made again.
fn term(lease: &Lease, transitions: i32) -> u64 {
    let made = lease.metadata.creation_timestamp.as_ref().map_or(0, |made| made.0.as_second());
    (made as u64) << 32 | u64::from(transitions as u32)
}

fn announce(office: &Office) {
    match office {
        Office::Leader { term } => tracing::info!("leading, in term {}", *term as u32),
        Office::Standby { leader: Some(leader) } => tracing::info!("standing by for {leader}"),
        Office::Standby { leader: None } => tracing::info!("standing by, with no leader"),
    }
}
