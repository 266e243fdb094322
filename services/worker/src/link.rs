//! A worker's life: one session after another, each with whichever coordinator then leads. The device,
//! its weights and the port for other workers outlast them.

use std::sync::Arc;
use std::time::Duration;

use baton_proto::CLUSTER_PROTOCOL;
use baton_proto::v1::cluster::{Held, Hello, report};
use tokio::time::timeout;

use crate::device::{Device, Loader};
use crate::dial::Dialler;
use crate::mesh::Door;
use crate::session::Session;
use crate::transfer::{self, Stock};
use crate::watchdog::{self, Pulse};
use crate::{Error, Settings};

pub const FIRST_RETRY: Duration = Duration::from_millis(10);
pub const LAST_RETRY: Duration = Duration::from_secs(1);
/// How long a worker that stops waits for the coordinator to hear why, or for its device.
const FAREWELL: Duration = Duration::from_secs(5);

pub async fn run(settings: Settings, load: Loader) -> Result<(), Error> {
    let (stock, at) = (Arc::new(Stock::new(settings.role, settings.rank)), &settings.advertise);
    let opened = Door::open(at, settings.secret.as_deref(), stock.incarnation).await;
    let (door, callers) =
        opened.map_err(|error| Error::Advertise(at.clone(), error.to_string()))?;
    let pulse = Arc::new(Pulse::new(settings.health.clone()));
    let (mut device, ports) = Device::start(load, stock.clone(), door.current(), pulse.clone());
    let _lending = transfer::lend(stock.clone(), callers);

    let (mut dialler, mut held, mut session) = (Dialler::new(&settings)?, Held::default(), None);
    let serve = async {
        loop {
            let joining = dialler.join(hello(&settings, &door, &held));
            let Some(joined) = settings.drain.run_until_cancelled(joining).await else {
                return Ok(());
            };
            let open = session.insert(Session::new(joined?, &stock, &door, &ports, &mut held)?);
            let ended = open.run(&settings, &door, &pulse, &mut held).await;
            settings.health.send_modify(|health| health.routable = false);
            door.forget();
            session.take().expect("it was just put there").close().await;
            if settings.drain.is_cancelled() {
                return Ok(());
            }
            let lost = Error::CoordinatorLost(ended?);
            if settings.supervised {
                return Err(lost);
            }
            tracing::warn!("{lost}");
        }
    };
    let halt = tokio::select! {
        biased;
        result = serve => Ok(result),
        halt = device.halted() => Err(halt),
        stuck = watchdog::watch(&pulse, &door) => Err(stuck),
    };
    drop((door, ports));
    let reason = match halt {
        Ok(result) => {
            // A device that is stuck is let go when the process ends.
            let _ = timeout(FAREWELL, device.stop(&settings.health)).await;
            return result;
        }
        Err(halt) => halt.to_string(),
    };
    if let Some(session) = session {
        // The cause is returned whether or not the coordinator heard it.
        let _ = timeout(FAREWELL, session.end_with(report::Kind::Failed(reason.clone()))).await;
    }
    Err(Error::Failed(reason))
}

fn hello(settings: &Settings, door: &Door, held: &Held) -> Hello {
    Hello {
        protocol: CLUSTER_PROTOCOL,
        role: settings.role.to_string(),
        group: settings.group,
        group_name: settings.group_name.clone(),
        rank: settings.rank,
        pid: std::process::id(),
        address: door.address.to_string(),
        rollout: settings.rollout.clone(),
        held: held.model.is_some().then(|| held.clone()),
    }
}

/// What a peer said, or what kept it from saying anything.
pub fn explain(status: tonic::Status) -> String {
    std::error::Error::source(&status).map_or_else(|| status.message().into(), root_cause)
}

fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
