//! An engine whose arithmetic is a hash, over a real page table and real two-token pages. Each
//! answer depends on every earlier position's entry, so one wrong, stale or unwritten page shows.
//! It panics at any step that breaks the contract of [`Step`], or starts from the wrong state.

use std::collections::{HashSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::{Arc, Mutex};

use baton_model::{
    CacheLayout, Chunk, DirectStore, Engine, Input, Limits, Page, PageStore, Peers, Pick, Picked,
    Profile, Result, Sampling, Shape, Snapshot, Span, Steering, Step, Strategy,
};

pub const PAGE_TOKENS: u32 = 2;
pub const VOCAB: u32 = 12;

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// What the model says after the last token of `entries`.
fn pick(entries: &[u64], pick: Pick, logprobs: Option<u8>, steering: &Steering) -> Picked {
    let state = hash(entries);
    let draw = |sampling: Sampling| {
        let first =
            (hash((state, sampling.key(entries.len() as u32 - 1))) % u64::from(VOCAB)) as u32;
        let mut logits: Vec<_> =
            (0..VOCAB).map(|token| 2.0 - ((token + VOCAB - first) % VOCAB) as f32).collect();
        steering.apply(&mut logits);
        (0..VOCAB).max_by(|&a, &b| logits[a as usize].total_cmp(&logits[b as usize])).unwrap()
    };
    let token = match pick {
        Pick::Sample(sampling) => draw(sampling),
        Pick::Given(token) => token,
    };
    let logprob = |token: u32| -((hash((state, token)) % 4096) as f32);
    let top = (0..logprobs.unwrap_or(0).into()).map(|token| (token, logprob(token))).collect();
    Picked { token, logprob: logprobs.map(|_| logprob(token)), top }
}

/// The same, worked out from the tokens alone, with no cache.
pub fn alone(tokens: &[u32], how: Pick, logprobs: Option<u8>) -> Picked {
    steered_alone(tokens, how, logprobs, &Steering::default())
}

pub fn steered_alone(
    tokens: &[u32],
    how: Pick,
    logprobs: Option<u8>,
    steering: &Steering,
) -> Picked {
    let mut entries = Vec::new();
    for token in tokens {
        entries.push(hash((&entries, token)));
    }
    pick(&entries, how, logprobs, steering)
}

/// The cache or the states, which have one head. A state is the entry of its last token.
struct Store {
    layout: CacheLayout,
    entries: Mutex<Vec<u64>>,
}

impl Store {
    fn new(page_tokens: u32) -> Arc<Self> {
        let head_bytes = page_tokens.max(1) as usize * size_of::<u64>();
        let layout = CacheLayout { format: "hashes".into(), page_tokens, head_bytes, heads: 0..1 };
        Arc::new(Self { layout, entries: Mutex::default() })
    }

    fn slots(&self, span: Span<'_>) -> impl Iterator<Item = usize> {
        let size = self.layout.page_tokens.max(1);
        span.pages
            .iter()
            .flat_map(move |page| (0..size).map(move |at| (page.0 * size + at) as usize))
    }
}

impl PageStore for Store {
    fn layout(&self) -> &CacheLayout {
        &self.layout
    }

    fn read(&self, span: Span, bytes: &mut [u8]) -> Result<()> {
        let entries = self.entries.lock().unwrap();
        bytes.copy_from_slice(
            &self.slots(span).flat_map(|slot| entries[slot].to_le_bytes()).collect::<Vec<_>>(),
        );
        Ok(())
    }

    fn write(&self, span: Span, bytes: &[u8]) -> Result<()> {
        let mut entries = self.entries.lock().unwrap();
        for (slot, entry) in self.slots(span).zip(bytes.as_chunks().0) {
            entries[slot] = u64::from_le_bytes(*entry);
        }
        Ok(())
    }

    fn direct(&self) -> Option<&dyn DirectStore> {
        None
    }
}

pub struct Fake {
    profile: Profile,
    limits: Limits,
    table: Vec<Vec<Page>>,
    cache: Arc<Store>,
    states: Arc<Store>,
    drawn: Vec<Option<u32>>,
    /// Launched, and run only when finished.
    pub in_flight: VecDeque<Step>,
    /// For each of those, unless it still waits for them.
    steerings: VecDeque<Vec<Steering>>,
}

impl Fake {
    /// A device that prefers `limits`, and has the memory for them.
    pub fn new(limits: Limits, mixed_step_tokens: u32, depth: u32) -> Self {
        let profile = Profile {
            device: "fake".into(),
            page_tokens: PAGE_TOKENS,
            page_bytes: 1,
            state_bytes: 0,
            memory: 1 << 30,
            preferred: limits,
            mixed_step_tokens,
            depth,
            keys_per_token: u32::MAX,
            strategies: Vec::new(),
            max_context: limits.context,
        };
        let (cache, states) = (Store::new(PAGE_TOKENS), Store::new(0));
        let (table, drawn, in_flight, steerings) = Default::default();
        Self { profile, limits, table, cache, states, drawn, in_flight, steerings }
    }

    /// Gives it a recurrent state.
    pub fn hybrid(mut self) -> Self {
        self.profile.state_bytes = 1;
        self
    }

    /// Follows a chunk's state through its `entries`.
    fn recur(&self, chunk: &Chunk, entries: &[u64]) {
        let (mut states, row) = (self.states.entries.lock().unwrap(), chunk.row.0 as usize);
        let slot = |snapshot: Snapshot| (self.limits.rows + snapshot.0) as usize;
        if let Some(last) = chunk.cached.checked_sub(1) {
            let start = states[chunk.snapshots.restore.map_or(row, slot)];
            assert_eq!(start, entries[last as usize], "the state is not at the chunk's start");
        }
        if let Some(save) = chunk.snapshots.save {
            assert!((1..=chunk.tokens()).contains(&save.tokens));
            states[slot(save.to)] = entries[(chunk.cached + save.tokens - 1) as usize];
        }
        states[row] = entries[entries.len() - 1];
    }

    /// `steering` is for its last read.
    fn run(&mut self, chunk: &Chunk, steering: &Steering) -> Vec<Picked> {
        let (row, first) = (chunk.row.0 as usize, chunk.first_new_page(PAGE_TOKENS));
        let pages = &mut self.table[row];
        assert!(first <= pages.len(), "the row has a gap");
        pages.splice(first.., chunk.new_pages.iter().copied());
        let slot = |at: u32| pages[(at / PAGE_TOKENS) as usize].0 * PAGE_TOKENS + at % PAGE_TOKENS;
        let mut cache = self.cache.entries.lock().unwrap();
        let mut entries: Vec<_> = (0..chunk.cached).map(|at| cache[slot(at) as usize]).collect();
        let tokens = match &chunk.input {
            Input::Tokens(tokens) => tokens.clone(),
            Input::Sampled => vec![self.drawn[row].take().expect("the row has drawn a token")],
        };
        for (at, token) in (chunk.cached..).zip(tokens) {
            entries.push(hash((&entries, token)));
            cache[slot(at) as usize] = entries[at as usize];
        }
        if self.profile.state_bytes > 0 {
            self.recur(chunk, &entries);
        }
        let answers = chunk.reads.iter().map(|read| {
            let seen = &entries[..=(chunk.cached + read.offset) as usize];
            let picked = pick(seen, read.pick, read.logprobs, steering);
            if let Pick::Sample(_) = read.pick {
                assert_eq!(seen.len(), entries.len(), "only a chunk's last token may sample");
                self.drawn[row] = Some(picked.token);
            }
            picked
        });
        answers.collect()
    }
}

impl Engine for Fake {
    fn profile(&self) -> Profile {
        self.profile.clone()
    }

    fn identity(&self) -> &[u8] {
        b"fake"
    }

    fn page_store(&mut self) -> Result<Arc<dyn PageStore>> {
        Ok(self.cache.clone())
    }

    fn state_store(&mut self) -> Result<Arc<dyn PageStore>> {
        Ok(self.states.clone())
    }

    fn vocabulary(&self) -> (&Path, usize) {
        (
            Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/letters")),
            VOCAB as usize,
        )
    }

    fn steer(&mut self, steerings: &[Steering]) -> Result<()> {
        self.steerings.push_back(steerings.into());
        assert_eq!(self.steerings.len(), self.in_flight.len(), "no step waits to be steered");
        Ok(())
    }

    fn workspace_bytes(&self, limits: &Limits, _: Option<Strategy>) -> u64 {
        limits.step_tokens.into()
    }

    fn connect(&mut self, _: Strategy, _: &Limits, _: Arc<dyn Peers>) -> Result<()> {
        Ok(())
    }

    /// Steps in flight are left unrun, so a page that one of them should have filled shows.
    fn disconnect(&mut self) {
        self.in_flight.clear();
        self.steerings.clear();
        self.table.fill(Vec::new());
        self.drawn.fill(None);
    }

    fn tune(&mut self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn set_tactics(&mut self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn cache_checksum(&mut self) -> Result<u64> {
        Ok(hash(&*self.cache.entries.lock().unwrap()))
    }

    fn reserve(&mut self, limits: &Limits) -> Result<()> {
        self.limits = *limits;
        self.table = vec![Vec::new(); limits.rows as usize];
        self.drawn = vec![None; limits.rows as usize];
        *self.cache.entries.lock().unwrap() = vec![u64::MAX; (limits.pages * PAGE_TOKENS) as usize];
        *self.states.entries.lock().unwrap() =
            vec![u64::MAX; (limits.rows + limits.snapshots) as usize];
        Ok(())
    }

    fn warmup_shapes(&self, limits: &Limits) -> Vec<Shape> {
        (1..=limits.rows).map(|sequences| Shape { sequences, tokens: 1 }).collect()
    }

    fn warm_up(&mut self, shape: Shape) -> Result<()> {
        assert!(shape.sequences <= self.limits.rows);
        Ok(())
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        assert!(self.in_flight.len() < self.profile.depth as usize);
        assert!(step.tokens() <= self.limits.step_tokens as usize);
        assert!(step.reads() <= self.limits.step_reads as usize);
        assert!(step.chunks.is_sorted_by_key(|chunk| chunk.input != Input::Sampled));
        let mut rows = HashSet::new();
        for chunk in &step.chunks {
            assert!(rows.insert(chunk.row), "a row appears twice");
            assert!(chunk.tokens() > 0 && chunk.end() <= self.limits.context);
        }
        let mut written = HashSet::new();
        let mut saves = step.chunks.iter().filter_map(|chunk| chunk.snapshots.save);
        assert!(saves.all(|save| written.insert(save.to)), "a snapshot is saved twice");
        let mut restores = step.chunks.iter().filter_map(|chunk| chunk.snapshots.restore);
        assert!(restores.all(|from| !written.contains(&from)), "a snapshot is saved and restored");
        assert_eq!(self.steerings.len(), self.in_flight.len(), "the last step is not steered");
        self.steerings.extend((!step.steered).then(Vec::new));
        self.in_flight.push_back(step.clone());
        Ok(())
    }

    fn finish(&mut self) -> Result<Vec<Picked>> {
        let step = self.in_flight.pop_front().expect("a step is in flight");
        let (steerings, mut answers) =
            (self.steerings.pop_front().expect("it is steered"), Vec::new());
        for chunk in &step.chunks {
            let reads = (answers.len() + chunk.reads.len()) as u32;
            let steering = steerings.iter().find(|steering| steering.read + 1 == reads);
            answers.extend(self.run(chunk, &steering.cloned().unwrap_or_default()));
        }
        Ok(answers)
    }
}
