//! Real models say what transformers says, through both protocols.

use baton_tests::{Cluster, Golden, Reply, Via};

#[test]
fn smollm2_says_what_was_recorded() {
    passes(&Golden::smollm2());
}

#[test]
fn granite_says_what_was_recorded() {
    passes(&Golden::granite());
}

fn passes(golden: &Golden) {
    let cluster = Cluster::up(&golden.model, &[]);
    golden.check_prompts(&cluster);
    let alone = cluster.ask_alone(Via::Grpc, &golden.requests());
    golden.check(&cluster, Via::Grpc, &alone);

    for via in [Via::Http, Via::HttpStream] {
        let together = cluster.ask_together(via, &golden.requests());
        golden.check(&cluster, via, &together);
        assert!(together.iter().any(|reply| reply.cached_tokens > 1000), "the long prompt missed");
        Reply::assert_same(&together, &alone, &format!("by {via:?}, cached and in company"));
    }
    cluster.returns_to_baseline();
}
