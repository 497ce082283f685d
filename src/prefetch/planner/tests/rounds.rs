//! One Kafka consumer on many partitions and a shared link, in simulated time.
//!
//! A round takes 1 MiB of each partition, on ten threads. It ends when all have answered or after 500 ms,
//! and a fetch that was too late is made again.

use super::*;

const THREADS: usize = 10;
const DEADLINE: Duration = Duration::from_millis(500);
const STEP: Duration = Duration::from_millis(10);
const SEGMENT: u64 = 16 * MIB;
const STEP_BACK: u64 = 12 * KIB;

/// In MiB/s.
const CONNECTION: u64 = 90;

struct Partition {
    number: u64,
    position: u64,
    answered: Time,
}

/// A fetch on one of the threads.
struct Running {
    reader: ReaderId,
    partition: u64,
    goal: u64,
    round: Time,
}

/// Measured from when every partition has answered twice.
#[derive(Debug, Default)]
struct Outcome {
    time: Duration,
    delivered: u64,
    downloaded: u64,
    requests: u64,
    unserved: Duration,
    /// Bytes downloaded for each one delivered, until then.
    cold_amplification: f64,
}

struct World {
    rig: Rig,
    rng: SmallRng,
    first_bytes: HashMap<RequestId, Time>,
    outcome: Outcome,
}

impl World {
    /// One step of a link of `link` MiB/s, which the requests that have been answered share evenly.
    fn transfer(&mut self, link: u64) {
        self.rig.pass(STEP);
        let (now, mut flowing) = (self.rig.now, Vec::new());
        for (id, ..) in &self.rig.requests {
            let delay = || now + Duration::from_millis(self.rng.random_range(10..45));
            flowing
                .extend((*self.first_bytes.entry(*id).or_insert_with(delay) <= now).then_some(*id));
        }
        let mut room = link * MIB * STEP.as_millis() as u64 / 1000;
        for (served, id) in flowing.iter().enumerate() {
            let Some(index) = self
                .rig
                .requests
                .iter()
                .position(|request| request.0 == *id)
            else {
                continue;
            };
            let range = &self.rig.requests[index].2;
            let bytes = (room / (flowing.len() - served) as u64)
                .min(CONNECTION * MIB * STEP.as_millis() as u64 / 1000)
                .min(range.end - range.start);
            (room, self.outcome.downloaded) = (room - bytes, self.outcome.downloaded + bytes);
            self.rig.deliver(index, bytes);
        }
        while self.rig.planner.stats().bytes_held > self.rig.planner.limit {
            self.rig.planner.evicted(self.rig.cached[0]);
            self.rig.settle();
        }
    }

    fn begin(&mut self, partition: &Partition, round: Time) -> Running {
        let (number, start) = (partition.position / SEGMENT, partition.position % SEGMENT);
        let [this, next] = [0, 1].map(|n| segment(partition.number << 32 | (number + n), SEGMENT));
        let (reader, _) = self
            .rig
            .open(&this, Some(&next), start.saturating_sub(STEP_BACK), None);
        Running {
            reader,
            partition: partition.number,
            goal: start + MIB,
            round,
        }
    }

    /// Takes what there is, and says whether the fetch is done.
    fn advance(&mut self, fetch: &Running) -> bool {
        while let Some(piece) = self.rig.poll(fetch.reader).unwrap() {
            if piece.end >= fetch.goal {
                self.rig.planner.close(fetch.reader);
                self.rig.settle();
                return true;
            }
        }
        false
    }
}

fn consume(count: u64, budget: u64, link: u64, seconds: u64, checks: bool) -> Outcome {
    let mut world = World {
        rig: Rig {
            checks,
            ..Rig::new(budget * MIB, true)
        },
        rng: SmallRng::seed_from_u64(count ^ budget ^ link),
        first_bytes: HashMap::new(),
        outcome: Outcome::default(),
    };
    let new = |number| Partition {
        number,
        position: 0,
        answered: Time::ZERO,
    };
    let (mut partitions, mut running) = (Vec::from_iter((0..count).map(new)), Vec::new());
    let mut warm = None;
    while world.rig.now.as_secs() < seconds {
        if warm.is_none()
            && partitions
                .iter()
                .all(|partition| partition.position >= 2 * MIB)
        {
            world.outcome = Outcome {
                cold_amplification: world.outcome.downloaded as f64
                    / world.outcome.delivered as f64,
                ..Outcome::default()
            };
            warm = Some((world.rig.now, world.rig.planner.stats().requests));
        }
        let (round, mut begun, mut served) = (world.rig.now, 0, Vec::new());
        while served.len() < partitions.len() && world.rig.now < round + DEADLINE {
            world.transfer(link);
            for _ in 0..2 {
                while running.len() < THREADS && begun < partitions.len() {
                    running.push(world.begin(&partitions[begun], round));
                    begun += 1;
                }
                let done = running.extract_if(.., |fetch| world.advance(fetch));
                served.extend(
                    done.filter(|fetch| fetch.round == round)
                        .map(|fetch| fetch.partition),
                );
            }
        }
        let (now, outcome) = (world.rig.now, &mut world.outcome);
        for partition in &mut partitions {
            if partition.position >= 2 * MIB {
                outcome.unserved = outcome.unserved.max(now - partition.answered);
            }
            if served.contains(&partition.number) {
                (partition.position, partition.answered) = (partition.position + MIB, now);
                outcome.delivered += MIB;
            }
        }
        partitions.sort_by_key(|partition| partition.answered);
    }
    let (began, requests) = warm.unwrap();
    Outcome {
        time: world.rig.now - began,
        requests: world.rig.planner.stats().requests - requests,
        ..world.outcome
    }
}

#[test]
fn no_link_budget_or_number_of_partitions_collapses_a_consumer() {
    let mut failed = Vec::new();
    for (link, seconds) in [(25, 20), (100, 6)] {
        for (count, budget) in [(8, 32), (32, 32), (32, 256), (64, 32)] {
            let outcome = consume(count, budget, link, seconds, false);
            let fair_round = Duration::from_secs_f64(count as f64 / link as f64);
            let share = outcome.delivered as f64 / (link * MIB) as f64 / outcome.time.as_secs_f64();
            let amplification = outcome.downloaded as f64 / outcome.delivered as f64;
            let per_mib = outcome.requests as f64 / (outcome.downloaded / MIB) as f64;
            // Where the end of a fetch cannot be kept until the next, it is downloaded twice.
            let (least, most) = if budget >= 3 * count {
                (0.9, 1.05)
            } else {
                (0.8, 1.2)
            };
            let line = format!(
                "{count} partitions, {budget} MiB, {link} MiB/s: {share:.2} of the link, \
                 {amplification:.2} of the bytes, {per_mib:.2} requests a MiB, unserved {:.1?}",
                outcome.unserved
            );
            let fair = outcome.unserved <= (3 * fair_round).max(2 * DEADLINE);
            if share < least || amplification > most || per_mib > 1.5 || !fair {
                failed.push(line);
            }
        }
    }
    assert!(failed.is_empty(), "{failed:#?}");
}

#[test]
fn a_cold_start_with_more_partitions_than_windows_wastes_little() {
    let amplification = [(128, 32), (256, 128)]
        .map(|(count, budget)| consume(count, budget, 100, count / 14, false).cold_amplification);
    assert!(
        amplification.iter().all(|times| *times < 1.5),
        "{amplification:?}"
    );
}

#[test]
fn rounds_keep_the_invariants_with_and_without_room_for_windows() {
    for (count, budget) in [(6, 64), (24, 16)] {
        assert!(consume(count, budget, 50, 3, true).delivered > 50 * MIB);
    }
}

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
    assert!(rig.planner.link.is_full() && rig.planner.stats().bytes_pinned > BUDGET / 4 * 3);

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
