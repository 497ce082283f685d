//! The segments that a reader is expected to pass through.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Weak;

use super::{Action, Fetch, LONG_WAIT, ReaderId, Time};
use crate::storage::{RemoteLogSegmentMetadata, SegmentKey, Successor, Successors};

/// Twice the concurrent downloads of the default budget, so that even the tiniest segments keep
/// them all busy.
const MAX_LEGS: usize = 256;

/// A place on a route.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Spot {
    /// Counts the segments since the reader began.
    pub(super) leg: u64,
    pub(super) position: u64,
}

impl Spot {
    /// Another position of the same leg.
    pub(super) fn at(self, position: u64) -> Self {
        Self { position, ..self }
    }
}

pub(super) struct Leg {
    pub(super) segment: RemoteLogSegmentMetadata,
    pub(super) wanted: Range<u64>,
    /// If it has been warmed, whether with its indexes.
    warmed: Option<bool>,
}

impl Leg {
    fn new(successor: &Successor) -> Self {
        Self {
            segment: successor.segment().clone(),
            wanted: successor.bytes(),
            warmed: None,
        }
    }
}

pub(super) struct Route {
    current: Leg,
    ahead: VecDeque<Leg>,
    /// The number of the current leg.
    number: u64,
    successors: Option<Weak<dyn Successors>>,
    /// A hint that overlaps the current segment, until `successors` says where to enter it.
    hint: Option<RemoteLogSegmentMetadata>,
    /// The segment whose successor is being asked for.
    resolving: Option<SegmentKey>,
    resolve_at: Time,
    /// Whether to prefetch indexes. True until the host crosses a border without asking for them.
    indexes: bool,
}

impl Route {
    pub(super) fn new(segment: &RemoteLogSegmentMetadata) -> Self {
        Self {
            current: Leg::new(&Successor::new(segment.clone())),
            ahead: VecDeque::new(),
            number: 0,
            successors: None,
            hint: None,
            resolving: None,
            resolve_at: Time::ZERO,
            indexes: true,
        }
    }

    pub(super) fn current(&self) -> &Leg {
        &self.current
    }

    pub(super) fn next(&self) -> Option<&Leg> {
        self.ahead.front()
    }

    pub(super) fn spot(&self, position: u64) -> Spot {
        let leg = self.number;
        Spot { leg, position }
    }

    /// Moves on to the next segment.
    pub(super) fn cross(&mut self) {
        if let Some(next) = self.ahead.pop_front() {
            self.current = next;
            self.number += 1;
            self.hint = None;
        }
    }

    /// Replaces the metadata of the current segment.
    pub(super) fn set_segment(&mut self, segment: &RemoteLogSegmentMetadata) {
        self.current.segment = segment.clone();
    }

    /// Widens the wanted range to include `position`. Returns whether it was outside.
    pub(super) fn include(&mut self, position: u64) -> bool {
        let wanted = &mut self.current.wanted;
        let unexpected = !wanted.contains(&position);
        wanted.start = wanted.start.min(position);
        if position >= wanted.end {
            wanted.end = self.current.segment.size();
        }
        unexpected
    }

    pub(super) fn want_indexes(&mut self, wanted: bool) {
        self.indexes = wanted;
    }

    /// Applies a fetch's hint of the next segment. If that cuts the route, returns where.
    pub(super) fn apply_hint(&mut self, fetch: &Fetch<'_>) -> Option<Spot> {
        self.successors.clone_from(&fetch.successors);
        let hint = fetch
            .hint
            .filter(|hint| hint.key() != fetch.segment.key())?;
        if self
            .next()
            .is_some_and(|next| next.segment.key() == hint.key())
        {
            return None;
        }
        self.ahead.clear();
        self.hint = None;
        let overlaps = hint.start_offset() <= fetch.segment.end_offset();
        if overlaps && self.successors.is_some() {
            self.hint = Some(hint.clone());
            self.resolve_at = Time::ZERO;
        } else {
            self.ahead
                .push_back(Leg::new(&Successor::new(hint.clone())));
        }
        let leg = self.number + 1;
        Some(Spot { leg, position: 0 })
    }

    pub(super) fn resolved(&mut self, after: SegmentKey, next: Option<Successor>, now: Time) {
        if self
            .resolving
            .take_if(|resolving| *resolving == after)
            .is_none()
            || self.last().key() != after
        {
            return;
        }
        match next {
            Some(next) => self.ahead.push_back(Leg::new(&next)),
            // The log may grow.
            None => self.resolve_at = now + LONG_WAIT,
        }
    }

    /// The first wanted byte at or after `from`, and the leg that has it.
    pub(super) fn first_wanted(&self, from: Spot, across: bool) -> Option<(Spot, &Leg)> {
        let legs = std::iter::once(&self.current).chain(self.ahead.iter().filter(|_| across));
        let mut legs = (self.number..)
            .zip(legs)
            .skip_while(|(leg, _)| *leg < from.leg);
        legs.find_map(|(number, leg)| {
            let position = if number == from.leg { from.position } else { 0 };
            let position = position.max(leg.wanted.start);
            (position < leg.wanted.end).then_some((
                Spot {
                    leg: number,
                    position,
                },
                leg,
            ))
        })
    }

    /// Warms the segments that begin within `reach` bytes of `position`, and asks for more of them
    /// if the route ends before that.
    pub(super) fn look_ahead(
        &mut self,
        reader: ReaderId,
        (position, reach): (u64, u64),
        warm: bool,
        now: Time,
        actions: &mut Vec<Action>,
    ) {
        let mut distance = self.current.wanted.end.saturating_sub(position);
        for leg in &mut self.ahead {
            if distance > reach {
                return;
            }
            if warm && leg.warmed < Some(self.indexes) {
                leg.warmed = Some(self.indexes);
                let segment = leg.segment.clone();
                let indexes = self.indexes;
                actions.push(Action::Warm { segment, indexes });
            }
            distance = distance.saturating_add(leg.wanted.end - leg.wanted.start);
        }
        // Without warming, one leg ahead is still needed to recognise the reader past the border.
        let most = if warm { MAX_LEGS } else { 1 };
        let after = self.last().clone();
        let short = distance <= reach && self.ahead.len() < most;
        if let Some(successors) = self.successors.clone()
            && short
            && now >= self.resolve_at
            && self.resolving != Some(after.key())
        {
            self.resolving = Some(after.key());
            actions.push(Action::Resolve {
                reader,
                successors,
                after,
                hint: self.hint.clone().filter(|_| self.ahead.is_empty()),
            });
        }
    }

    fn last(&self) -> &RemoteLogSegmentMetadata {
        &self.ahead.back().unwrap_or(&self.current).segment
    }
}
