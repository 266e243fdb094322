//! The leases under which other workers read this one's pages. A loan lives inside the holding whose
//! pages it covers, so it ends before they can be reused, and its number never stands again.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard};

/// The loans that stand. Clones share them, so any thread may ask.
#[derive(Clone, Debug, Default)]
pub struct Loans(Arc<Mutex<Book>>);

#[derive(Debug, Default)]
struct Book {
    granted: u64,
    standing: HashSet<u64>,
}

impl Loans {
    /// Whether the pages offered under this number are still what they were.
    pub fn stands(&self, number: u64) -> bool {
        self.book().standing.contains(&number)
    }

    pub(crate) fn grant(&self) -> Loan {
        let mut book = self.book();
        book.granted += 1;
        let number = book.granted;
        book.standing.insert(number);
        Loan { number, offered: 0, loans: self.clone() }
    }

    fn book(&self) -> MutexGuard<'_, Book> {
        self.0.lock().expect("nothing panics with the book open")
    }
}

#[derive(Debug)]
pub struct Loan {
    pub number: u64,
    /// Leading pages that it covers so far.
    pub offered: usize,
    loans: Loans,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.loans.book().standing.remove(&self.number);
    }
}
