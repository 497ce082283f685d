//! From errors and panics to Java exceptions, all of them an `IOException`.

use std::io;

use jni::strings::{JNIStr, JNIString};
use jni::{Env, EnvUnowned, Outcome, jni_str};
use segue::{Error, ErrorKind};

/// Why a native method failed.
#[derive(Debug)]
pub(crate) struct Failure(Error);

impl Failure {
    fn internal(message: impl Into<String>) -> Self {
        Self(Error::new(ErrorKind::Internal, message))
    }

    fn class(&self) -> &'static JNIStr {
        match self.0.kind() {
            ErrorKind::NotFound => jni_str!("segue/kafka/Native$NotFound"),
            ErrorKind::Interrupted => jni_str!("java/io/InterruptedIOException"),
            _ if self.0.is_retryable() => jni_str!("segue/kafka/Native$Retriable"),
            _ => jni_str!("java/io/IOException"),
        }
    }

    fn throw(&self, env: &mut Env<'_>) -> jni::errors::Result<()> {
        if env.exception_check() {
            return Ok(());
        }
        // Unlike a look-up by name, this asks the loader of `Native`, whatever the thread's is.
        let class = env.find_class(self.class());
        // Returning with nothing thrown would pass for success.
        let class = class.or_else(|_| env.find_class(jni_str!("java/io/IOException")))?;
        env.throw_new(&class, JNIString::new(self.0.to_string()))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        error
            .downcast::<Error>()
            .map_or_else(|other| Self::internal(other.to_string()), Self)
    }
}

impl From<jni::errors::Error> for Failure {
    fn from(error: jni::errors::Error) -> Self {
        Self::internal(format!("a call into the JVM failed: {error}"))
    }
}

/// Runs the body of a native method. If that fails or panics, this throws, and Java ignores the
/// value.
pub(crate) fn guard<'l, T: Default>(
    env: &mut EnvUnowned<'l>,
    body: impl FnOnce(&mut Env<'l>) -> Result<T, Failure>,
) -> T {
    let failure = match env.with_env(body).into_outcome() {
        Outcome::Ok(value) => return value,
        Outcome::Err(failure) => failure,
        Outcome::Panic(payload) => {
            let formatted = payload.downcast_ref::<String>().map(String::as_str);
            let message = formatted.or_else(|| payload.downcast_ref::<&str>().copied());
            Failure::internal(format!(
                "segue panicked: {}",
                message.unwrap_or("no message")
            ))
        }
    };
    // jni reports even a successful throw as an error.
    let _ = env.with_env(|env| failure.throw(env));
    T::default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_not_found_is_thrown_as_not_found_even_from_a_stream() {
        for (kind, class) in [
            (ErrorKind::NotFound, "segue/kafka/Native$NotFound"),
            (ErrorKind::StoreNotFound, "java/io/IOException"),
            (ErrorKind::PermissionDenied, "java/io/IOException"),
            (ErrorKind::Corrupt, "java/io/IOException"),
            (ErrorKind::Unreachable, "segue/kafka/Native$Retriable"),
            (ErrorKind::Throttled, "segue/kafka/Native$Retriable"),
            (ErrorKind::Interrupted, "java/io/InterruptedIOException"),
        ] {
            let error = io::Error::from(Error::new(kind, "failed"));
            assert_eq!(Failure::from(error).class().to_string(), class, "{kind:?}");
        }
    }
}
