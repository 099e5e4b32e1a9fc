//! Each peer, driven as its own program drives it.

use crate::stream::{Step, score};
use dynamo_kv_router::protocols::*;
use dynamo_kv_router::{RadixTree, SyncIndexer, ThreadPoolIndexer};
use kv_index::{ChainBlockMap, ChainIndex, SequenceHash, StoredBlock};
use std::sync::Arc;

/// Returns the checksum of the answer.
pub type Lookup = Box<dyn Fn(&[u64]) -> u64 + Send>;

pub trait Contender {
    fn remove(&mut self, worker: u32, names: &[u64]);
    fn store(&mut self, step: &Step);
    /// Returns once all writes have been applied.
    fn settle(&mut self) {}
    fn lookup(&self, hashes: &[u64]) -> u64;
    /// A way to look up from another thread, if the index has one.
    fn reader(&self) -> Option<Lookup>;
}

/// Views words as a peer's wrapper of words, so that no peer pays for a copy that its own decoder would not make.
fn view<From, To>(items: &[From]) -> &[To] {
    assert!(size_of::<From>() == size_of::<To>() && align_of::<From>() == align_of::<To>());
    unsafe { std::slice::from_raw_parts(items.as_ptr().cast(), items.len()) }
}

pub struct Smg {
    index: Arc<ChainIndex>,
    workers: Vec<(u32, ChainBlockMap)>,
}

impl Smg {
    pub fn new(workers: u32) -> Self {
        assert_eq!(std::mem::offset_of!(StoredBlock, seq_hash), 0);
        let index = Arc::new(ChainIndex::with_max_workers(workers as usize));
        let workers: Vec<_> =
            (0..workers).map(|n| (index.intern_worker(&n.to_string()).unwrap(), ChainBlockMap::new())).collect();
        assert!(workers.iter().enumerate().all(|(n, worker)| worker.0 as usize == n));
        Self { index, workers }
    }

    fn answer(index: &ChainIndex, hashes: &[u64]) -> u64 {
        let mut sum = 0u64;
        index.score_into(
            hashes,
            |hash| *hash,
            false,
            |worker, blocks| sum = sum.wrapping_add(score(worker as u64, blocks)),
        );
        sum
    }
}

impl Contender for Smg {
    fn remove(&mut self, worker: u32, names: &[u64]) {
        let (id, map) = &mut self.workers[worker as usize];
        self.index.apply_removed(*id, view(names), map);
    }
    fn store(&mut self, step: &Step) {
        let (id, map) = &mut self.workers[step.worker as usize];
        // A refusal shows as wrong answers.
        let _ = self.index.apply_stored(*id, view(step.stored), step.parent.map(SequenceHash), map);
    }
    fn lookup(&self, hashes: &[u64]) -> u64 {
        Self::answer(&self.index, hashes)
    }
    fn reader(&self) -> Option<Lookup> {
        let index = self.index.clone();
        Some(Box::new(move |hashes| Self::answer(&index, hashes)))
    }
}

fn event(worker: u32, data: KvCacheEventData) -> RouterEvent {
    RouterEvent::new(worker as u64, KvCacheEvent { event_id: 0, data, dp_rank: 0 })
}

fn removal(worker: u32, names: &[u64]) -> RouterEvent {
    event(worker, KvCacheEventData::Removed(KvCacheRemoveData { block_hashes: view(names).to_vec() }))
}

fn store(step: &Step) -> RouterEvent {
    let blocks = step.stored.iter().map(|&[name, local]| KvCacheStoredBlockData {
        block_hash: ExternalSequenceBlockHash(name),
        tokens_hash: LocalBlockHash(local),
        mm_extra_info: None,
    });
    let parent_hash = step.parent.map(ExternalSequenceBlockHash);
    event(
        step.worker,
        KvCacheEventData::Stored(KvCacheStoreData { parent_hash, start_position: None, blocks: blocks.collect() }),
    )
}

fn checksum(answer: OverlapScores) -> u64 {
    answer.scores.iter().fold(0, |sum, (worker, blocks)| sum.wrapping_add(score(worker.worker_id, *blocks)))
}

impl Contender for RadixTree {
    fn remove(&mut self, worker: u32, names: &[u64]) {
        let _ = self.apply_event(removal(worker, names));
    }
    fn store(&mut self, step: &Step) {
        let _ = self.apply_event(store(step));
    }
    fn lookup(&self, hashes: &[u64]) -> u64 {
        checksum(self.find_matches(view(hashes).to_vec(), false))
    }
    fn reader(&self) -> Option<Lookup> {
        None
    }
}

/// Dynamo's concurrent indexes take writes only through their pool. One writer thread costs the least CPU.
pub struct Pooled<Backend: SyncIndexer> {
    pool: ThreadPoolIndexer<Backend>,
    runtime: tokio::runtime::Runtime,
    unsent: Vec<RouterEvent>,
}

impl<Backend: SyncIndexer> Pooled<Backend> {
    pub fn new(backend: Backend) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        Self { pool: ThreadPoolIndexer::new(backend, 1, 16), runtime, unsent: Vec::new() }
    }
}

impl<Backend: SyncIndexer> Contender for Pooled<Backend> {
    fn remove(&mut self, worker: u32, names: &[u64]) {
        self.unsent.push(removal(worker, names));
    }
    fn store(&mut self, step: &Step) {
        self.unsent.push(store(step));
    }
    // Sent in a burst, a request's events wake the writer the fewest times.
    fn settle(&mut self) {
        self.unsent.drain(..).for_each(|event| self.pool.enqueue_event(event).unwrap());
        self.runtime.block_on(self.pool.flush_and_wait()).unwrap();
    }
    fn lookup(&self, hashes: &[u64]) -> u64 {
        checksum(self.pool.backend().find_matches(view(hashes), false))
    }
    fn reader(&self) -> Option<Lookup> {
        let backend = self.pool.backend_arc();
        Some(Box::new(move |hashes| checksum(backend.find_matches(view(hashes), false))))
    }
}
