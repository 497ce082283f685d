//! What segue keeps in a store: manifests, keys and cursors.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| segue::fuzzing::stored(data));
