//! The native methods. Each must match its declaration in `Native.java`, which nothing checks.

use std::io::BufRead;
use std::slice;
use std::sync::Arc;

use jni::objects::{JByteArray, JClass, JObject, JObjectArray, JString};
use jni::sys::{jboolean, jbyte, jint, jlong};
use jni::{EnvUnowned, JavaVM, jni_sig, jni_str};
use segue::storage::IndexType;

use crate::failure::guard;
use crate::handles::Storage;
use crate::settings::Settings;
use crate::{arguments, handles, logs, recorder, unreadable};

/// Whether the Java thread that made the current call is interrupted. The flag stays set.
fn interrupted() -> bool {
    let answer = JavaVM::singleton().and_then(|vm| {
        vm.with_local_frame(2, |env| {
            let class = env.find_class(jni_str!("java/lang/Thread"))?;
            let name = jni_str!("currentThread");
            let signature = jni_sig!("()Ljava/lang/Thread;");
            let thread = env.call_static_method(&class, name, signature, &[])?.l()?;
            env.call_method(&thread, jni_str!("isInterrupted"), jni_sig!("()Z"), &[])?
                .z()
        })
    });
    // A JVM that cannot answer may have an exception pending, so the call has to end.
    answer.unwrap_or(true)
}

fn known(offset: jlong) -> Option<i64> {
    Some(offset).filter(|offset| *offset >= 0)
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
        let runtime = settings.open()?;
        let start = settings.start(runtime.segue().clone());
        Ok(handles::add_storage(Storage {
            plugin: Arc::new(runtime.block_on(start)?),
            runtime: runtime.with_interrupt(interrupted),
        }))
    })
}

// SAFETY: JNI reserves this name for the Java method, so no other symbol has it.
#[unsafe(no_mangle)]
extern "system" fn Java_segue_kafka_Native_observe<'l>(
    mut env: EnvUnowned<'l>,
    _: JClass<'l>,
    storage: jlong,
    facts: JObjectArray<'l, JString<'l>>,
) {
    guard(&mut env, |env| {
        let broker = arguments::broker(arguments::pairs(env, &facts)?);
        handles::storage(storage)?.plugin.observe(&broker);
        Ok(())
    });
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
    log_start: jlong,
) -> JByteArray<'l> {
    guard(&mut env, |env| {
        let segment = arguments::segment(env, &segment)?;
        let files = arguments::files(env, &files)?;
        let storage = handles::storage(storage)?;
        let copy = storage.plugin.copy(&segment, &files, known(log_start));
        Ok(match storage.runtime.block_on(copy)? {
            Some(custom_metadata) => env.byte_array_from_slice(&custom_metadata)?,
            None => JByteArray::default(),
        })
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
        let end = bounded
            .then(|| arguments::unsigned("end position", end))
            .transpose()?;
        let own = handles::storage(storage)?;
        let bytes = own.runtime.block_on(own.plugin.fetch(&segment, start, end));
        let reader = own.runtime.reader(bytes.inspect_err(unreadable::note)?);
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
        let storage = handles::storage(storage)?;
        let bytes = storage
            .runtime
            .block_on(storage.plugin.fetch_index(&segment, index));
        // A segment need not have a transaction index.
        let is_optional = |error: &segue::Error| {
            index == IndexType::Transaction && error.kind() == segue::ErrorKind::NotFound
        };
        if let Err(error) = &bytes
            && !is_optional(error)
        {
            unreadable::note(error);
        }
        Ok(env.byte_array_from_slice(&bytes?)?)
    })
}

// SAFETY: JNI reserves this name for the Java method, so no other symbol has it.
#[unsafe(no_mangle)]
extern "system" fn Java_segue_kafka_Native_delete<'l>(
    mut env: EnvUnowned<'l>,
    _: JClass<'l>,
    storage: jlong,
    segment: JObject<'l>,
    deletion: JString<'l>,
    log_start: jlong,
) {
    guard(&mut env, |env| {
        let segment = arguments::segment(env, &segment)?;
        let why = arguments::deletion(&deletion.try_to_string(env)?);
        let storage = handles::storage(storage)?;
        let delete = storage.plugin.delete(&segment, why, known(log_start));
        Ok(storage.runtime.block_on(delete)?)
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
