//! How many of this rank's tokens have been routed to each expert.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use baton_model::{Config, ExpertLoad, Result};

use crate::routes::Routes;

/// By layer, among those that have experts.
pub struct Load(Vec<Vec<AtomicU32>>);

impl Load {
    pub fn new(config: &Config) -> Self {
        let experts = config.routing.map_or(0, |routing| routing.experts);
        let layer = |_| (0..experts).map(|_| AtomicU32::new(0)).collect();
        Self((0..config.expert_layers).map(layer).collect())
    }

    pub fn count(&self, layer: usize, routes: &Routes) {
        for slot in &routes.slots {
            self.0[layer][slot.expert].fetch_add(1, Relaxed);
        }
    }
}

impl ExpertLoad for Load {
    fn read(&self) -> Result<Vec<Vec<u32>>> {
        Ok(self.0.iter().map(|layer| layer.iter().map(|n| n.load(Relaxed)).collect()).collect())
    }
}
