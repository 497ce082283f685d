//! Batch headers, records in every codec, markers and the indexer.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| segue::format::fuzzing::batch(data));
