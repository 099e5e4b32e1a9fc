//! usage: PROGRAM CONTENDER RECORDING throughput|latency single|joined
//!
//! The passes and their output are those of `bench_index play`, in `../passes.hpp`.

mod contenders;
mod stream;

use contenders::{Contender, Pooled, Smg};
use dynamo_kv_router::{ConcurrentRadixTreeCompressed, PositionalIndexer, RadixTree};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;
use stream::{Request, Stream};

fn cpu_seconds() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

fn resident_bytes() -> i64 {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
    statm.split(' ').nth(1).unwrap().parse::<i64>().unwrap() * unsafe { libc::sysconf(libc::_SC_PAGESIZE) }
}

fn write(index: &mut impl Contender, request: &Request, single: bool) {
    for step in &request.steps {
        for names in step.removed.chunks(if single { 1 } else { usize::MAX }) {
            index.remove(step.worker, names);
        }
        index.store(step);
    }
    index.settle();
}

fn throughput<Index: Contender>(stream: &Stream, make: impl Fn() -> Index, single: bool) {
    let (bytes, start) = (resident_bytes(), cpu_seconds());
    let mut index = make();
    let mut wrong = 0;
    for request in &stream.requests {
        wrong += usize::from(index.lookup(request.hashes) != request.checksum);
        write(&mut index, request, single);
    }
    let (seconds, bytes) = (cpu_seconds() - start, resident_bytes() - bytes);
    println!(r#"{{"cpu_s": {seconds}, "resident_bytes": {bytes}, "wrong": {wrong}}}"#);
    std::mem::forget(index);
}

fn time_us(lookup: impl Fn(&[u64]) -> u64, hashes: &[u64]) -> f64 {
    let start = Instant::now();
    std::hint::black_box(lookup(hashes));
    start.elapsed().as_secs_f64() * 1e6
}

fn wait_for(counter: &AtomicUsize, value: usize) {
    while counter.load(SeqCst) < value {
        std::thread::yield_now();
    }
}

fn latency(stream: &Stream, mut index: impl Contender, single: bool) {
    let next = &stream.requests[1..];
    let mut times = Vec::with_capacity(next.len());
    let mut prompt = Vec::new();
    if let Some(reader) = index.reader() {
        let (ready, started) = (AtomicUsize::new(0), AtomicUsize::new(0));
        std::thread::scope(|scope| {
            let (times, ready, started) = (&mut times, &ready, &started);
            scope.spawn(move || {
                for (turn, request) in next.iter().enumerate() {
                    request.hashes.clone_into(&mut prompt);
                    ready.store(turn + 1, SeqCst);
                    wait_for(started, turn + 1);
                    times.push(time_us(&reader, &prompt));
                }
            });
            for turn in 0..next.len() {
                wait_for(ready, turn + 1);
                started.store(turn + 1, SeqCst);
                write(&mut index, &stream.requests[turn], single);
            }
        });
    } else {
        for (turn, request) in next.iter().enumerate() {
            write(&mut index, &stream.requests[turn], single);
            request.hashes.clone_into(&mut prompt);
            times.push(time_us(|hashes| index.lookup(hashes), &prompt));
        }
    }
    times.sort_by(f64::total_cmp);
    println!(r#"{{"p50_us": {}, "p99_us": {}}}"#, times[times.len() / 2], times[times.len() * 99 / 100]);
    std::mem::forget(index);
}

fn run<Index: Contender>(stream: &Stream, make: impl Fn() -> Index, pass: &str, single: bool) {
    match pass {
        "throughput" => throughput(stream, make, single),
        "latency" => latency(stream, make(), single),
        _ => panic!("unknown pass {pass}"),
    }
}

pub fn main() {
    let [_, contender, path, pass, removals] = &std::env::args().collect::<Vec<_>>()[..] else {
        panic!("usage: CONTENDER RECORDING throughput|latency single|joined")
    };
    let stream = stream::parse(stream::map_words(path));
    let single = removals == "single";
    match contender.as_str() {
        "smg-chain" => run(&stream, || Smg::new(stream.workers), pass, single),
        "dynamo-compressed" => run(&stream, || Pooled::new(ConcurrentRadixTreeCompressed::new()), pass, single),
        "dynamo-positional" => run(&stream, || Pooled::new(PositionalIndexer::new(64)), pass, single),
        "dynamo-tree" => run(&stream, RadixTree::new, pass, single),
        _ => panic!("unknown contender {contender}"),
    }
}
