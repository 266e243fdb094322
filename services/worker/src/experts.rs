//! Reports the tokens that this rank has routed to each expert. The device only counts; the counts
//! are read beside its steps, once a second.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use baton_model::{ExpertLoad, Result};
use baton_proto::v1::cluster::{ExpertTokens, report};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;

const PERIOD: Duration = Duration::from_secs(1);

/// A device's counts, and what they were when last read.
#[derive(Clone)]
pub struct Tally {
    device: Arc<dyn ExpertLoad>,
    last: Vec<Vec<u32>>,
}

impl Tally {
    /// Leaves out what has been counted so far, which is warmup.
    pub fn start(device: Arc<dyn ExpertLoad>) -> Result<Self> {
        Ok(Self { last: device.read()?, device })
    }

    /// What has been counted since, if anything has. A device that fails says so in its next step.
    fn advance(&mut self) -> Option<ExpertTokens> {
        let now = self.device.read().ok().filter(|now| *now != self.last)?;
        let pairs = now.iter().flatten().zip(self.last.iter().flatten());
        let tokens = pairs.map(|(now, last)| now.wrapping_sub(*last)).collect();
        self.last = now;
        Some(ExpertTokens { experts: self.last.first()?.len() as u32, tokens })
    }
}

pub async fn report(
    mut serving: watch::Receiver<Option<Tally>>,
    reports: &mpsc::Sender<report::Kind>,
) -> Infallible {
    let mut tally = None;
    loop {
        tokio::time::sleep(PERIOD).await;
        if serving.has_changed().unwrap_or(false) {
            tally = serving.borrow_and_update().clone();
        }
        let Some(mut own) = tally.take() else { continue };
        let Ok((news, own)) = spawn_blocking(move || (own.advance(), own)).await else { continue };
        tally = Some(own);
        // If it has stopped serving meanwhile, some of that may be the next warmup.
        if let Some(news) = news.filter(|_| !serving.has_changed().unwrap_or(true)) {
            drop(reports.send(report::Kind::ExpertTokens(news)).await);
        }
    }
}
