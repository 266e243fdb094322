//! Finds markers in text that comes a character at a time.

/// Holds the end of the text for as long as it may be the start of a marker.
#[derive(Default)]
pub struct Watch(String);

impl Watch {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Gives the marker that `letter` completes, and adds to `passed` what can be part of none.
    pub fn push(
        &mut self,
        letter: char,
        markers: impl IntoIterator<Item = &'static str> + Clone,
        passed: &mut String,
    ) -> Option<&'static str> {
        self.0.push(letter);
        while !self.0.is_empty() {
            match markers.clone().into_iter().find(|marker| marker.starts_with(&self.0)) {
                Some(marker) if marker.len() == self.0.len() => {
                    self.0.clear();
                    return Some(marker);
                }
                Some(_) => break,
                None => passed.push(self.0.remove(0)),
            }
        }
        None
    }

    /// Adds what is held to `passed`.
    pub fn release(&mut self, passed: &mut String) {
        passed.push_str(&self.0);
        self.0.clear();
    }
}
