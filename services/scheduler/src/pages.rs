//! The pool of KV pages, and the prefix cache over it.
//!
//! A page is blank, leased, or idle: published and leased by nobody. An idle page counts as free,
//! and the one idle for longest is reused once no blank page is left.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};

use baton_model::Page;
use sha2::{Digest as _, Sha256};

/// Stands for all the tokens from a sequence's start to the end of one page. It is a cryptographic
/// hash, as a collision would give one user another's context.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Digest([u8; 32]);

impl Digest {
    /// What comes before the first page of a request that has a salt. Others start from the default.
    pub fn salted(salt: &str) -> Self {
        Self::default().chain(b"salt", salt.as_bytes())
    }

    /// The digest of the page that follows this one.
    pub fn then(&self, tokens: &[u32]) -> Self {
        self.chain(b"page", bytemuck::cast_slice(tokens))
    }

    /// `kind` keeps one kind of input from standing for another.
    fn chain(&self, kind: &[u8; 4], bytes: &[u8]) -> Self {
        Self(
            Sha256::new_with_prefix(kind)
                .chain_update(self.0)
                .chain_update(bytes)
                .finalize()
                .into(),
        )
    }
}

/// A share in a page. It is given back by value, so only once.
#[derive(Debug)]
pub struct PageLease {
    page: Page,
    generation: u32,
}

impl PageLease {
    pub fn page(&self) -> Page {
        self.page
    }
}

#[derive(Clone, Default)]
struct State {
    leases: u32,
    /// Rises each time the page is taken for new contents.
    generation: u32,
    published: Option<Digest>,
    /// Its key in `Pool::idle`, while it is there.
    idle_since: u64,
}

pub struct Pool {
    states: Vec<State>,
    blank: Vec<Page>,
    idle: BTreeMap<u64, Page>,
    published: HashMap<Digest, Page>,
    releases: u64,
}

impl Pool {
    pub fn new(pages: u32) -> Self {
        Self {
            states: vec![State::default(); pages as usize],
            blank: (0..pages).rev().map(Page).collect(),
            idle: BTreeMap::new(),
            published: HashMap::new(),
            releases: 0,
        }
    }

    pub fn free(&self) -> u32 {
        (self.blank.len() + self.idle.len()) as u32
    }

    /// A page to write to.
    pub fn take(&mut self) -> Option<PageLease> {
        let page = self.blank.pop().or_else(|| Some(self.idle.pop_first()?.1))?;
        let state = &mut self.states[page.0 as usize];
        if let Some(digest) = state.published.take() {
            self.published.remove(&digest);
        }
        state.leases = 1;
        state.generation = state.generation.wrapping_add(1);
        Some(PageLease { page, generation: state.generation })
    }

    /// The page that holds a prefix's end, if it is cached.
    pub fn find(&self, digest: &Digest) -> Option<Page> {
        self.published.get(digest).copied()
    }

    pub fn is_leased(&self, page: Page) -> bool {
        self.states[page.0 as usize].leases > 0
    }

    /// A page to read, which [`Pool::find`] has just given.
    pub fn share(&mut self, page: Page) -> PageLease {
        let state = &mut self.states[page.0 as usize];
        if state.leases == 0 {
            self.idle.remove(&state.idle_since);
        }
        state.leases += 1;
        PageLease { page, generation: state.generation }
    }

    /// Offers a full, computed page to other sequences, unless one of them holds its twin. An idle
    /// twin gives way, as it would be reused before the pages that follow this one.
    pub fn publish(&mut self, lease: &PageLease, digest: Digest) {
        self.forget(&digest);
        if let Entry::Vacant(entry) = self.published.entry(digest) {
            entry.insert(lease.page);
            self.state(lease).published = Some(digest);
        }
    }

    /// Makes a page blank, if it is idle.
    pub fn forget(&mut self, digest: &Digest) {
        if let Some(page) = self.find(digest).filter(|&page| !self.is_leased(page)) {
            let state = &mut self.states[page.0 as usize];
            state.published = None;
            self.published.remove(digest);
            self.idle.remove(&state.idle_since);
            self.blank.push(page);
        }
    }

    pub fn release(&mut self, lease: PageLease) {
        self.releases += 1;
        let now = self.releases;
        let state = self.state(&lease);
        state.leases -= 1;
        if state.leases > 0 {
            return;
        }
        if state.published.is_some() {
            state.idle_since = now;
            self.idle.insert(now, lease.page);
        } else {
            self.blank.push(lease.page);
        }
    }

    fn state(&mut self, lease: &PageLease) -> &mut State {
        let state = &mut self.states[lease.page.0 as usize];
        assert_eq!(state.generation, lease.generation, "{:?} was reused while leased", lease.page);
        state
    }
}
