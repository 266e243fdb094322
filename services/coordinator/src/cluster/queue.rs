//! The requests that wait for a worker: by priority, and then oldest first, so that one from a lost
//! worker goes ahead of those that never ran.

use std::collections::{BTreeSet, HashMap};

use super::RequestId;

#[derive(Default)]
pub struct Queue {
    order: BTreeSet<(i32, RequestId)>,
    priorities: HashMap<RequestId, i32>,
}

impl Queue {
    /// False if it was there already.
    pub fn insert(&mut self, id: RequestId, priority: i32) -> bool {
        self.priorities.insert(id, priority);
        self.order.insert((priority, id))
    }

    pub fn remove(&mut self, id: &RequestId) {
        if let Some(priority) = self.priorities.remove(id) {
            self.order.remove(&(priority, *id));
        }
    }

    pub fn contains(&self, id: &RequestId) -> bool {
        self.priorities.contains_key(id)
    }

    pub fn len(&self) -> usize {
        self.order.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &RequestId> {
        self.order.iter().map(|(_, id)| id)
    }
}
