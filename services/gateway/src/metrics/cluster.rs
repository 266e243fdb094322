//! The coordinator's [`Status`] as metrics. Nothing is counted here, so these always agree with
//! `GET /v1/cluster`, and a worker's or a link's series go when it does.

use baton_coordinator::{Status, WorkerState};
use prometheus::{CounterVec, GaugeVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts};

use super::Sheet;

pub fn sheet(status: &Status) -> Sheet {
    let sheet = Sheet::new(&status.model);
    let leads = status.coordinator.leads;
    sheet
        .add(IntGauge::new("leader", "1 on the coordinator that has the workers."))
        .set(leads.into());
    // Only one coordinator gives these, so that a sum over all counts each once.
    if leads {
        totals(&sheet, status);
        workers(&sheet, status);
        links(&sheet, status);
        experts(&sheet, status);
    }
    sheet
}

fn totals(sheet: &Sheet, Status { serving, queued, replays, handoffs, .. }: &Status) {
    for (name, help, value) in [
        ("serving", "1 while requests can be served.", serving.is_some().into()),
        ("num_requests_waiting", "Requests that wait for a worker.", *queued),
        ("num_handoffs_waiting", "Hand-offs that wait for room to generate.", handoffs.waiting),
    ] {
        sheet.add(IntGauge::new(name, help)).set(value as i64);
    }
    for (name, help, value) in [
        ("request_replays_total", "Requests moved from a lost worker.", *replays),
        ("handoffs_total", "Hand-offs whose pages all arrived.", handoffs.done),
        ("handoff_retries_total", "Times that the generation side had no room.", handoffs.retries),
        ("handoff_recomputes_total", "Hand-offs given up and computed again.", handoffs.recomputes),
    ] {
        sheet.add(IntCounter::new(name, help)).inc_by(value);
    }
}

fn workers(sheet: &Sheet, Status { workers, .. }: &Status) {
    use WorkerState::{Draining, Failed, Loading, Ready, Warming};
    let states = sheet.add(IntGaugeVec::new(Opts::new("workers", "Workers by state."), &["state"]));
    for (state, name) in [
        (Loading, "loading"),
        (Warming, "warming"),
        (Ready, "ready"),
        (Draining, "draining"),
        (Failed, "failed"),
    ] {
        let count = workers.iter().filter(|worker| worker.state == state).count();
        states.with_label_values(&[name]).set(count as i64);
    }

    const SEAT: &[&str] = &["role", "group", "rank"];
    let gauge = |name, help| sheet.add(GaugeVec::new(Opts::new(name, help), SEAT));
    let running = gauge("num_requests_running", "Requests that a worker has.");
    let cache = gauge("kv_cache_usage_perc", "Share of pages that sequences hold, from 0 to 1.");
    let preemptions = Opts::new("num_preemptions_total", "Times that a sequence lost its pages.");
    let preemptions = sheet.add(IntCounterVec::new(preemptions, SEAT));
    for worker in workers.iter().filter(|worker| matches!(worker.state, Ready | Draining)) {
        let seat = [worker.role.clone(), worker.group.to_string(), worker.rank.to_string()];
        let free = f64::from(worker.free_pages) / f64::from(worker.total_pages);
        running.with_label_values(&seat).set(worker.requests.into());
        cache.with_label_values(&seat).set(1.0 - free);
        preemptions.with_label_values(&seat).inc_by(worker.preemptions);
    }
}

fn experts(sheet: &Sheet, Status { expert_tokens, .. }: &Status) {
    let options = Opts::new("expert_tokens_total", "Tokens routed to an expert.");
    let tokens = sheet.add(IntCounterVec::new(options, &["layer", "expert"]));
    for (layer, counts) in expert_tokens.iter().enumerate() {
        for (expert, &count) in counts.iter().enumerate() {
            tokens.with_label_values(&[layer.to_string(), expert.to_string()]).inc_by(count);
        }
    }
}

fn links(sheet: &Sheet, Status { links, .. }: &Status) {
    let counter = |name, help| sheet.add(CounterVec::new(Opts::new(name, help), &["from", "to"]));
    let pulls = counter("kv_transfers_total", "Pulls of pages that succeeded.");
    let bytes = counter("kv_transfer_bytes_total", "Bytes that those pulls moved.");
    let seconds = counter("kv_transfer_seconds_total", "Time in those pulls, with their waits.");
    for link in links {
        let ends = [link.from.to_string(), link.to.to_string()];
        pulls.with_label_values(&ends).inc_by(link.pulls as f64);
        bytes.with_label_values(&ends).inc_by(link.bytes as f64);
        seconds.with_label_values(&ends).inc_by(link.pull_micros as f64 / 1e6);
    }
}
