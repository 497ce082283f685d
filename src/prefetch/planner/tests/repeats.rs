//! Fetches that came too late, and are made again.

use super::*;

/// Kafka's `remote.fetch.max.wait.ms`.
const DEADLINE: Duration = Duration::from_millis(500);
const SEGMENT: u64 = 16 * MIB;

/// Evicts until there is room for the connections' buffers, as the driver does.
fn trim_cache(rig: &mut Rig) {
    while rig.planner.stats().bytes_held > rig.planner.limit / 4 * 3 && !rig.cached.is_empty() {
        rig.planner.evicted(rig.cached[0]);
        rig.settle();
    }
}

#[test]
fn windows_that_nobody_reads_do_not_make_a_late_fetch_late_for_ever() {
    const BUDGET: u64 = 32 * MIB;
    // A full link.
    let trickle = |rig: &mut Rig| {
        rig.pass(Duration::from_millis(50));
        if !rig.requests.is_empty() {
            rig.deliver(0, 128 << 10);
        }
        trim_cache(rig);
    };
    let mut rig = Rig::new(BUDGET, true);
    // Too many readers for each to keep a fetch that it has read.
    for number in 3..13 {
        let (reader, _) = rig.open(&segment(number, KIB), None, 0, None);
        rig.read(reader, KIB);
        rig.planner.close(reader);
    }
    let (abandoned, _) = rig.open(&segment(0, 1024 * MIB), None, 0, None);
    rig.read(abandoned, 64 * MIB);
    rig.planner.close(abandoned);
    while !rig.requests.is_empty() {
        trickle(&mut rig);
    }
    assert!(rig.planner.stats().bytes_pinned > BUDGET / 4 * 3);

    // Two partitions each fetch their first MiB again and again.
    let waited = [1, 2, 1, 2, 1, 2, 1, 2].map(|partition| {
        let (reader, _) = rig.open(&segment(partition, SEGMENT), None, 0, None);
        let mut waited = false;
        loop {
            match rig.poll(reader).unwrap() {
                Some(piece) if piece.end >= MIB => break,
                Some(_) => {}
                None => {
                    waited = true;
                    trickle(&mut rig);
                }
            }
        }
        rig.planner.close(reader);
        trickle(&mut rig);
        waited
    });
    assert_eq!(waited[4..], [false; 4], "{waited:?}");
}

/// Takes one MiB over a slow link, from the middle of a round, and returns whether it was in time.
fn fetch_slowly(rig: &mut Rig, partition: u64, start: u64) -> bool {
    let (reader, _) = rig.open(&segment(partition << 32, 1024 * MIB), None, start, None);
    let opened = rig.now;
    loop {
        trim_cache(rig);
        match rig.poll(reader).unwrap() {
            Some(piece) if piece.end >= start + MIB => break,
            Some(_) => continue,
            None => rig.pass(DEADLINE / 10),
        }
        for index in (0..rig.requests.len()).rev() {
            rig.deliver(index, 128 * KIB);
        }
    }
    rig.planner.close(reader);
    rig.settle();
    trim_cache(rig);
    rig.now <= opened + DEADLINE / 2
}

#[test]
fn late_fetches_that_together_outgrow_the_cache_do_not_evict_each_other_for_ever() {
    let mut stuck = Vec::new();
    for (budget, count) in [(16, 6), (32, 10), (32, 12), (32, 14), (64, 20), (64, 28)] {
        let mut rig = Rig::new(budget * MIB, true);
        // Each partition comes to have its next fetch prefetched, and then all miss a few deadlines.
        for start in (0..8).chain([7; 3]) {
            for partition in 0..count {
                fetch_slowly(&mut rig, partition, start * MIB);
            }
        }
        let mut unanswered = Vec::from_iter(0..count);
        for _ in 0..4 {
            unanswered.retain(|partition| !fetch_slowly(&mut rig, *partition, 7 * MIB));
        }
        stuck.extend(
            unanswered
                .iter()
                .map(|partition| (budget, count, *partition)),
        );
    }
    assert_eq!(stuck, []);
}
