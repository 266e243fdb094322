//! An inference cluster for mixture-of-experts language models.
fn main() {}
