//! The clouds that a store can be in.

use crate::{Error, ErrorKind};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cloud {
    S3,
    Google,
    Azure,
}

impl Cloud {
    pub(super) fn of_scheme(scheme: &str) -> Option<Self> {
        let mut all = [Self::S3, Self::Google, Self::Azure].into_iter();
        all.find(|cloud| scheme.eq_ignore_ascii_case(cloud.scheme()))
    }

    pub(super) fn scheme(self) -> &'static str {
        match self {
            Self::S3 => "s3",
            Self::Google => "gs",
            Self::Azure => "az",
        }
    }

    /// The error for a build without its Cargo feature.
    pub(super) fn unsupported(self) -> Error {
        let feature = match self {
            Self::S3 => "s3",
            Self::Google => "gcs",
            Self::Azure => "azure",
        };
        let message = format!(
            "{}:// stores need segue's `{feature}` feature",
            self.scheme()
        );
        Error::new(ErrorKind::Unsupported, message)
    }
}
