//! The native methods. Each must match its declaration in `Native.java`, which nothing checks.

use std::io::BufRead;
use std::slice;

use jni::objects::{JByteArray, JClass, JObject, JObjectArray, JString};
use jni::sys::{jboolean, jbyte, jint, jlong};
use jni::{EnvUnowned, JavaVM, jni_sig, jni_str};
use segue::restore::Amendment;
use segue::storage::IndexType;

use crate::failure::guard;
use crate::settings::Settings;
use crate::{arguments, handles, logs, recorder, unreadable};

/// Whether the Java thread that made the current call is interrupted. The flag stays set.
fn interrupted() -> bool {
    let answer = JavaVM::singleton().and_then(|vm| {
        vm.with_local_frame(2, |env| {
            let class = env.find_class(jni_str!("java/lang/Thread"))?;
            let (name, signature) = (jni_str!("currentThread"), jni_sig!("()Ljava/lang/Thread;"));
            let thread = env.call_static_method(&class, name, signature, &[])?.l()?;
            env.call_method(&thread, jni_str!("isInterrupted"), jni_sig!("()Z"), &[])?
                .z()
        })
    });
    // A JVM that cannot answer may have an exception pending, so the call has to end.
    answer.unwrap_or(true)
}

fn signed(bytes: &[u8]) -> &[jbyte] {
    // SAFETY: `u8` and `i8` have the same size and alignment, and every value is valid for both.
    unsafe { slice::from_raw_parts(bytes.as_ptr().cast(), bytes.len()) }
}

// SAFETY: JNI reserves this name for the Java method, so no other symbol has it.
#[unsafe(no_mangle)]
extern "system" fn Java_segue_kafka_Native_start<'l>(mut env: EnvUnowned<'l>, _: JClass<'l>) {
    guard(&mut env, |_| {
        logs::install();
        recorder::install();
        handles::describe();
        unreadable::describe();
        Ok(())
    });
}

// SAFETY: JNI reserves this name for the Java method, so no other symbol has it.
#[unsafe(no_mangle)]
extern "system" fn Java_segue_kafka_Native_open<'l>(
    mut env: EnvUnowned<'l>,
    _: JClass<'l>,
    settings: JObjectArray<'l, JString<'l>>,
) -> jlong {
    guard(&mut env, |env| {
        let settings = Settings::parse(&arguments::pairs(env, &settings)?)?;
        Ok(handles::add_storage(
            settings.open()?.with_interrupt(interrupted),
        ))
    })
}

// SAFETY: JNI reserves this name for the Java method, so no other symbol has it.
#[unsafe(no_mangle)]
extern "system" fn Java_segue_kafka_Native_close<'l>(
    mut env: EnvUnowned<'l>,
    _: JClass<'l>,
    handle: jlong,
) {
    guard(&mut env, |_| {
        handles::close(handle);
        Ok(())
    });
}

// SAFETY: JNI reserves this name for the Java method, so no other symbol has it.
#[unsafe(no_mangle)]
extern "system" fn Java_segue_kafka_Native_copy<'l>(
    mut env: EnvUnowned<'l>,
    _: JClass<'l>,
    storage: jlong,
    segment: JObject<'l>,
    files: JObject<'l>,
) -> JByteArray<'l> {
    guard(&mut env, |env| {
        let (segment, files) = (
            arguments::segment(env, &segment)?,
            arguments::files(env, &files)?,
        );
        Ok(
            match handles::storage(storage)?.copy_log_segment_data(&segment, &files)? {
                Some(custom_metadata) => env.byte_array_from_slice(&custom_metadata)?,
                None => JByteArray::default(),
            },
        )
    })
}

// SAFETY: JNI reserves this name for the Java method, so no other symbol has it.
#[unsafe(no_mangle)]
extern "system" fn Java_segue_kafka_Native_fetch<'l>(
    mut env: EnvUnowned<'l>,
    _: JClass<'l>,
    storage: jlong,
    segment: JObject<'l>,
    start: jint,
    bounded: jboolean,
    end: jint,
) -> jlong {
    guard(&mut env, |env| {
        let segment = arguments::segment(env, &segment)?;
        let start = arguments::unsigned("start position", start)?;
        let mut end = bounded
            .then(|| arguments::unsigned("end position", end))
            .transpose()?;
        if let Some(live) = Amendment::of(&segment).data_bytes() {
            end = Some(end.unwrap_or(u64::MAX).min(live.saturating_sub(1)));
            if start >= live {
                return Ok(handles::EMPTY_STREAM);
            }
        }
        let reader = handles::storage(storage)?.fetch_log_segment(&segment, None, start, end);
        let reader = reader.inspect_err(unreadable::note)?;
        Ok(handles::add_stream(storage, reader))
    })
}

// SAFETY: JNI reserves this name for the Java method, so no other symbol has it.
#[unsafe(no_mangle)]
extern "system" fn Java_segue_kafka_Native_read<'l>(
    mut env: EnvUnowned<'l>,
    _: JClass<'l>,
    stream: jlong,
    buffer: JByteArray<'l>,
    offset: jint,
    length: jint,
) -> jint {
    guard(&mut env, |env| {
        if stream == handles::EMPTY_STREAM {
            return Ok(-1);
        }
        let stream = handles::stream(stream)?;
        let mut reader = stream.reader.lock();
        let piece = reader.fill_buf().inspect_err(|error| {
            error
                .get_ref()
                .and_then(|error| error.downcast_ref())
                .into_iter()
                .for_each(unreadable::note);
        })?;
        if piece.is_empty() {
            return Ok(-1);
        }
        let count = piece
            .len()
            .min(arguments::unsigned("length", length)? as usize);
        buffer.set_region(env, offset, signed(&piece[..count]))?;
        reader.consume(count);
        Ok(count as jint)
    })
}

// SAFETY: JNI reserves this name for the Java method, so no other symbol has it.
#[unsafe(no_mangle)]
extern "system" fn Java_segue_kafka_Native_fetchIndex<'l>(
    mut env: EnvUnowned<'l>,
    _: JClass<'l>,
    storage: jlong,
    segment: JObject<'l>,
    index: JString<'l>,
) -> JByteArray<'l> {
    guard(&mut env, |env| {
        let segment = arguments::segment(env, &segment)?;
        let index = arguments::index_type(&index.try_to_string(env)?)?;
        let mut bytes = handles::storage(storage)?.fetch_index(&segment, index);
        if index == IndexType::Transaction {
            bytes = Amendment::of(&segment).transaction_index(bytes);
        }
        Ok(env.byte_array_from_slice(&bytes.inspect_err(unreadable::note)?)?)
    })
}

// SAFETY: JNI reserves this name for the Java method, so no other symbol has it.
#[unsafe(no_mangle)]
extern "system" fn Java_segue_kafka_Native_delete<'l>(
    mut env: EnvUnowned<'l>,
    _: JClass<'l>,
    storage: jlong,
    segment: JObject<'l>,
) {
    guard(&mut env, |env| {
        let segment = arguments::segment(env, &segment)?;
        Ok(handles::storage(storage)?.delete_log_segment_data(&segment)?)
    });
}

// SAFETY: JNI reserves this name for the Java method, so no other symbol has it.
#[unsafe(no_mangle)]
extern "system" fn Java_segue_kafka_Native_nextLogLine<'l>(
    mut env: EnvUnowned<'l>,
    _: JClass<'l>,
    debug: jboolean,
) -> JString<'l> {
    guard(&mut env, |env| {
        Ok(match logs::next_line(debug) {
            Some(line) => env.new_string(line)?,
            None => JString::default(),
        })
    })
}

// SAFETY: JNI reserves this name for the Java method, so no other symbol has it.
#[unsafe(no_mangle)]
extern "system" fn Java_segue_kafka_Native_metrics<'l>(
    mut env: EnvUnowned<'l>,
    _: JClass<'l>,
) -> JString<'l> {
    guard(&mut env, |env| Ok(env.new_string(recorder::report())?))
}
