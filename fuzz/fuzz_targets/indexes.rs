//! The indexes, the producer snapshot and the text files of a partition folder.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| segue::format::fuzzing::indexes(data));
