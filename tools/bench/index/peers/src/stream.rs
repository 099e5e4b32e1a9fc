//! Reads the file that `bench_index record` writes. `../recording.hpp` gives the format.

pub struct Step<'a> {
    pub worker: u32,
    pub removed: &'a [u64],
    pub parent: Option<u64>,
    /// A name and a local hash for each block.
    pub stored: &'a [[u64; 2]],
}

pub struct Request<'a> {
    pub hashes: &'a [u64],
    pub checksum: u64,
    pub steps: Vec<Step<'a>>,
}

pub struct Stream<'a> {
    pub workers: u32,
    pub requests: Vec<Request<'a>>,
}

pub fn map_words(path: &str) -> &'static [u64] {
    use std::os::fd::AsRawFd;
    let file = std::fs::File::open(path).expect("cannot open the recording");
    let bytes = file.metadata().unwrap().len() as usize;
    let flags = libc::MAP_PRIVATE | libc::MAP_POPULATE;
    let start = unsafe { libc::mmap(std::ptr::null_mut(), bytes, libc::PROT_READ, flags, file.as_raw_fd(), 0) };
    assert!(start != libc::MAP_FAILED, "cannot read the recording");
    // Any bytes are valid words, and the mapping is never undone.
    unsafe { std::slice::from_raw_parts(start.cast(), bytes / 8) }
}

pub fn parse(mut words: &[u64]) -> Stream<'_> {
    let mut take = |count: u64| words.split_off(..count as usize).expect("the recording is cut short");
    let head = take(4);
    let requests = (0..head[1])
        .map(|_| {
            let &[hashes, checksum, worker, steps] = take(4) else { unreachable!() };
            Request {
                hashes: take(hashes),
                checksum,
                steps: (0..steps)
                    .map(|_| {
                        let &[removed, stored, has_parent, parent] = take(4) else { unreachable!() };
                        Step {
                            worker: worker as u32,
                            removed: take(removed),
                            parent: (has_parent != 0).then_some(parent),
                            stored: take(2 * stored).as_chunks().0,
                        }
                    })
                    .collect(),
            }
        })
        .collect();
    Stream { workers: head[0] as u32, requests }
}

/// One worker's share of an answer's checksum.
pub fn score(worker: u64, blocks: u32) -> u64 {
    let weight = (worker + 1).wrapping_mul(0x9e3779b97f4a7c15);
    (weight ^ (weight >> 32)).wrapping_mul(blocks as u64)
}
