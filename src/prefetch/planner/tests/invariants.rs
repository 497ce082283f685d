//! The invariants that hold between any two events.

use super::*;

pub(super) fn check(rig: &Rig) {
    let planner = &rig.planner;
    let chunks = &rig.planner.chunks;
    let mut pinned = 0;
    let mut cached = 0;
    let mut in_flight = 0;
    let mut requests = 0;
    let mut holds = 0;
    let mut previous = None;
    for (id, chunk) in chunks.iter() {
        let key = chunk.segment.key();
        assert!(previous <= Some((key, chunk.range.start)), "chunks overlap");
        previous = Some((key, chunk.range.end));
        assert!((chunk.range.start..=chunk.range.end).contains(&chunk.filled));
        assert_eq!(chunk.is_complete(), chunk.requests.is_empty());
        assert_eq!(chunk.is_complete(), !chunks.downloading().contains(&id));
        assert_eq!(chunk.holders.is_empty(), rig.cached.contains(&id));
        assert!(
            chunk.is_complete() || !chunk.holders.is_empty(),
            "a download has no reader"
        );
        for (reader, spot) in &chunk.holders {
            assert_eq!(
                planner.readers.get(*reader).unwrap().held.get(spot),
                Some(&id)
            );
        }
        if chunk.holders.is_empty() {
            cached += chunk.cost();
        } else {
            pinned += chunk.cost() + chunk.scratch;
        }
        in_flight += chunk.range.end - chunk.filled;
        (requests, holds) = (requests + chunk.requests.len(), holds + chunk.holders.len());
    }
    assert_eq!(
        (pinned, cached, in_flight, requests),
        (
            chunks.pinned(),
            chunks.cached(),
            chunks.in_flight(),
            rig.requests.len()
        )
    );
    assert!(pinned <= planner.limit, "over the budget");
    assert!(chunks.downloading().len() <= planner.max_downloads);

    let mut streams = 0;
    let mut active = 0;
    for (id, reader) in planner.readers.iter() {
        let costs = reader
            .held
            .values()
            .map(|id| chunks.get(*id).unwrap().cost());
        assert_eq!(reader.held_bytes, costs.sum::<u64>());
        assert_eq!(reader.demanding, planner.demand.contains(&id));
        assert!(reader.held.is_empty() || planner.readers.rank(id).holds);
        holds -= reader.held.len();
        streams += u64::from(reader.end.is_some());
        active += u64::from(planner.readers.rank(id).is_active);
    }
    assert_eq!(
        (holds, streams, active),
        (0, planner.readers.streams(), planner.readers.active())
    );
}
