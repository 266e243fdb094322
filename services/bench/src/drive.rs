//! Sends a plan. Every request yields exactly one reply, failed or not, and none is retried.

use std::sync::Arc;
use std::time::Instant;

use tokio::task::JoinSet;

use crate::client::Client;
use crate::progress::Progress;
use crate::reply::{Recorder, Reply};
use crate::workload::Plan;

pub async fn run(client: &Arc<Client>, plan: Plan) -> Vec<Reply> {
    let total = plan.lanes.iter().map(|lane| lane.requests.len()).sum();
    let progress = Arc::new(Progress::start(plan.load, total));
    let (origin, salt) = (Instant::now(), fastrand::u64(..));
    let mut lanes = JoinSet::new();
    for lane in plan.lanes {
        if lane.start > origin.elapsed() {
            tokio::time::sleep_until((origin + lane.start).into()).await;
        }
        let (client, progress) = (client.clone(), progress.clone());
        lanes.spawn(async move {
            let mut due = lane.start.as_secs_f64() * 1e3;
            let mut replies = Vec::new();
            for request in &lane.requests {
                let mut recorder =
                    Recorder { reply: Reply::default(), origin, progress: progress.clone() };
                client.send(request, salt, &mut recorder).await;
                recorder.reply.late = recorder.reply.sent - due;
                due = recorder.now();
                progress.add_reply(recorder.reply.error.is_some());
                replies.push(recorder.reply);
            }
            replies
        });
    }
    let replies = lanes.join_all().await.into_iter().flatten().collect();
    progress.finish();
    replies
}
