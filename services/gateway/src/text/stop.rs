//! Stop strings over text that arrives in pieces. Text is held only while it might be the start of
//! a stop, no part of a matched stop is released, and the result does not depend on the pieces.

use std::sync::Arc;

/// Finds the first stop string to be completed; of several completed together, the longest. Clones
/// share their tables.
#[derive(Clone)]
pub struct Stops {
    searches: Vec<Search>,
    held: String,
}

/// A Knuth-Morris-Pratt search, which costs the same for each byte however long the stop is.
#[derive(Clone)]
struct Search {
    stop: Arc<[u8]>,
    /// For each prefix of the stop, by its last index: its longest proper suffix that is a prefix.
    borders: Arc<Vec<usize>>,
    /// How much of the stop the text now ends with.
    matched: usize,
}

impl Search {
    fn new(stop: &str) -> Self {
        let mut search = Self { stop: stop.as_bytes().into(), borders: vec![0].into(), matched: 0 };
        for index in 1..search.stop.len() {
            search.advance(search.stop[index]);
            Arc::make_mut(&mut search.borders).push(search.matched);
        }
        Self { matched: 0, ..search }
    }

    /// The stop's length if `byte` completes it.
    fn advance(&mut self, byte: u8) -> Option<usize> {
        while self.matched > 0 && self.stop[self.matched] != byte {
            self.matched = self.borders[self.matched - 1];
        }
        self.matched += usize::from(self.stop[self.matched] == byte);
        (self.matched == self.stop.len()).then_some(self.matched)
    }
}

impl Stops {
    /// Watches for `stops`, none of which is empty.
    pub fn new(stops: &[String]) -> Self {
        Self { searches: stops.iter().map(|stop| Search::new(stop)).collect(), held: String::new() }
    }

    /// Takes in `text` and appends what is safe to `released`. Gives the stop if one matched, after
    /// which nothing more may be pushed.
    pub fn push(&mut self, text: &str, released: &mut String) -> Option<String> {
        let start = self.held.len();
        self.held.push_str(text);
        for (index, byte) in text.bytes().enumerate() {
            if let Some(length) = self.searches.iter_mut().filter_map(|s| s.advance(byte)).max() {
                self.held.truncate(start + index + 1);
                let stop = self.held.split_off(self.held.len() - length);
                self.finish(released);
                return Some(stop);
            }
        }
        let suspect = self.searches.iter().map(|search| search.matched).max().unwrap_or(0);
        released.push_str(self.held.drain(..self.held.len() - suspect).as_str());
        None
    }

    /// Ends the text and releases what was held.
    pub fn finish(&mut self, released: &mut String) {
        released.push_str(&self.held);
        self.held.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What each piece releases, and whether a stop matched.
    fn run(stops: &[String], pieces: &[String]) -> (Vec<String>, bool) {
        let (mut matcher, mut released) = (Stops::new(stops), Vec::new());
        for piece in pieces {
            if matcher.push(piece, released.push_mut(String::new())).is_some() {
                return (released, true);
            }
        }
        matcher.finish(released.push_mut(String::new()));
        (released, false)
    }

    #[test]
    fn held_text_is_released_on_a_mismatch_and_at_the_end() {
        let (released, stopped) = run(&["END".into()], &["aE", "N", "x", "EN"].map(String::from));
        assert_eq!(released, ["a", "", "ENx", "", "EN"]);
        assert!(!stopped);
    }

    #[test]
    fn every_split_stops_where_a_search_of_the_whole_text_does() {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut words = |count: usize, shortest: usize| -> Vec<String> {
            let mut word =
                || (0..rng.usize(shortest..6)).map(|_| ['a', 'é', 'è'][rng.usize(..3)]).collect();
            (0..count).map(|_| word()).collect()
        };
        for round in 0..5000 {
            let (stops, pieces) = (words(round % 4, 1), words(round % 9, 0));
            let text = pieces.concat();
            let found =
                stops.iter().filter_map(|stop| text.find(stop).map(|at| (at + stop.len(), at)));
            let cut = found.min().map(|(_, start)| start);
            let (released, stopped) = run(&stops, &pieces);
            assert_eq!(
                released.concat(),
                text[..cut.unwrap_or(text.len())],
                "{stops:?} {pieces:?}"
            );
            assert_eq!(stopped, cut.is_some());
        }
    }
}
