//! What goes wrong, and how often.
//!
//! A fault is drawn only at the point where it can take effect, so each one that is counted
//! against [`Faults::limit`] really happened.

use rand::{RngExt, rngs::StdRng};
use serde::{Deserialize, Serialize};

/// The faults to inject; none by default.
///
/// Each number is a probability. `throttle`, `error` and `reset` exclude one another, as do `cut`,
/// `silent` and `trickle`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Faults {
    /// A request is answered 503 `SlowDown`.
    pub throttle: f64,
    /// A request is answered 500.
    pub error: f64,
    /// The connection is reset before any answer.
    pub reset: f64,
    /// An object's body ends at a random point short of its `Content-Length`.
    pub cut: f64,
    /// An object's body stops at a random point, and stays open until the client closes it.
    pub silent: f64,
    /// From a random point, an object's body comes a few bytes each 50 ms.
    pub trickle: f64,
    /// A write or delete is applied and then answered 500. Beginning a multipart upload is spared:
    /// no client can abort an upload whose id it never saw.
    pub lost_reply: f64,
    /// Every connection is reset as soon as it is used, whatever `only` and `limit` say.
    pub outage: bool,
    /// Spare all but the keys that end so. Lists and bulk deletes have no key.
    pub only: Option<String>,
    /// Inject at most this many faults from now on.
    pub limit: Option<u64>,
}

/// What happens to a request instead of being carried out.
#[derive(Clone, Copy)]
pub(super) enum RequestFault {
    Throttle,
    Error,
    Reset,
}

/// What happens to the rest of a body.
#[derive(Clone, Copy)]
pub(super) enum BodyFault {
    Cut,
    Silent,
    Trickle,
}

impl Faults {
    pub(super) fn draw_for_request(&mut self, key: &str, rng: &mut StdRng) -> Option<RequestFault> {
        let odds = [
            (self.throttle, RequestFault::Throttle),
            (self.error, RequestFault::Error),
            (self.reset, RequestFault::Reset),
        ];
        self.draw(key, &odds, rng)
    }

    /// A fault for a body of `len` bytes, and how many bytes go out before it.
    pub(super) fn draw_for_body(
        &mut self,
        key: &str,
        len: u64,
        rng: &mut StdRng,
    ) -> Option<(BodyFault, u64)> {
        if len == 0 {
            return None;
        }
        let odds = [
            (self.cut, BodyFault::Cut),
            (self.silent, BodyFault::Silent),
            (self.trickle, BodyFault::Trickle),
        ];
        let fault = self.draw(key, &odds, rng)?;
        Some((fault, rng.random_range(0..len)))
    }

    pub(super) fn draw_lost_reply(&mut self, key: &str, rng: &mut StdRng) -> Option<()> {
        let odds = [(self.lost_reply, ())];
        self.draw(key, &odds, rng)
    }

    fn draw<T: Copy>(&mut self, key: &str, odds: &[(f64, T)], rng: &mut StdRng) -> Option<T> {
        let spared = self.only.as_deref().is_some_and(|end| !key.ends_with(end));
        if spared || self.limit == Some(0) || odds.iter().all(|(chance, _)| *chance <= 0.0) {
            return None;
        }
        let mut roll: f64 = rng.random();
        for &(chance, fault) in odds {
            if roll < chance {
                self.limit = self.limit.map(|left| left - 1);
                return Some(fault);
            }
            roll -= chance;
        }
        None
    }
}
