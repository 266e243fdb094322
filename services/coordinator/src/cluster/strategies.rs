//! Which strategy a group exchanges tokens by: the best that all its ranks offer and that has not
//! failed. One that has failed is not tried again while any rank of the group lives.

use baton_model::Strategy;
use baton_proto::v1::cluster::Profile;

#[derive(Default)]
pub struct Strategies {
    current: Option<String>,
    /// Each with the reason.
    struck: Vec<(String, String)>,
}

impl Strategies {
    /// The one being tried or used. A group of one has none.
    pub fn current(&self) -> Option<&str> {
        self.current.as_deref()
    }

    pub fn choose(
        &mut self,
        profiles: &[Profile],
        forced: Option<Strategy>,
    ) -> Result<Option<String>, String> {
        let [first, _, ..] = profiles else { return Ok(None) };
        let mut offered = first.strategies.clone();
        offered.retain(|name| profiles.iter().all(|profile| profile.strategies.contains(name)));
        if offered.is_empty() {
            return Err("the ranks' devices have no strategy in common".into());
        }
        if let Some(forced) = forced.map(|forced| forced.to_string()) {
            if !offered.contains(&forced) {
                let offered = offered.join(", ");
                return Err(format!("--strategy {forced} is not among this device's: {offered}"));
            }
            offered = vec![forced];
        }
        let stands = |name: &String| self.struck.iter().all(|(struck, _)| struck != name);
        self.current = offered.into_iter().find(stands);
        if self.current.is_none() {
            let reasons = self.struck.iter().map(|(name, reason)| format!("{name}: {reason}"));
            return Err(format!("no strategy works; {}", reasons.collect::<Vec<_>>().join("; ")));
        }
        Ok(self.current.clone())
    }

    pub fn strike(&mut self, reason: String) {
        if let Some(name) = self.current.take() {
            tracing::warn!("passed over {name}: {reason}");
            self.struck.push((name, reason));
        }
    }
}
