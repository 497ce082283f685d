//! Reads the settings of Aiven's plugin as segue's own, so that a switch changes only the class and its path.

use segue::Result;

use crate::values::{flag, invalid};

/// Those that are one of segue's under another name.
const RENAMED: [(&str, &str); 16] = [
    ("upload.rate.limit.bytes.per.second", "upload.rate"),
    ("storage.root", "store"),
    ("storage.s3.region", "s3.region"),
    ("storage.s3.endpoint.url", "s3.endpoint"),
    ("storage.s3.storage.class", "store.storage.class"),
    ("storage.aws.access.key.id", "store.access.key.id"),
    ("storage.aws.secret.access.key", "store.secret.access.key"),
    ("storage.aws.session.token", "store.session.token"),
    ("storage.gcs.endpoint.url", "store.endpoint"),
    ("storage.gcs.credentials.json", "store.service.account.key"),
    (
        "storage.gcs.credentials.path",
        "store.application.credentials",
    ),
    ("storage.azure.endpoint.url", "store.endpoint"),
    ("storage.azure.account.name", "store.account.name"),
    ("storage.azure.account.key", "store.access.key"),
    ("storage.azure.sas.token", "store.sas.key"),
    ("storage.azure.connection.string", "store.connection.string"),
];

/// The starts of those that change nothing that is stored: caches, metrics, time-outs and logging.
const IGNORED: [&str; 9] = [
    "fetch.",
    "metrics.",
    "iceberg.",
    "structure.provider.",
    "key.prefix.mask",
    "storage.overwrite.enabled",
    "storage.s3.api.call.",
    "storage.s3.legacy.md5.plugin.enabled",
    "storage.gcs.resumable.upload.chunk.size",
];

const BACKENDS: [&str; 4] = [
    ".S3Storage",
    ".GcsStorage",
    ".AzureBlobStorage",
    ".FileSystemStorage",
];

/// Credential providers whose sources segue's own search covers.
const PROVIDERS: [&str; 6] = [
    ".DefaultCredentialsProvider",
    ".EnvironmentVariableCredentialsProvider",
    ".ProfileCredentialsProvider",
    ".WebIdentityTokenFileCredentialsProvider",
    ".ContainerCredentialsProvider",
    ".InstanceProfileCredentialsProvider",
];

#[derive(Debug, PartialEq)]
pub(crate) enum Meaning {
    /// It is this setting of segue's, with this value.
    Is(&'static str, String),
    /// It asks for what segue does anyway.
    Default,
    Ignored,
}

/// `None` if the name is not one of Aiven's.
pub(crate) fn translate(name: &str, value: &str) -> Result<Option<Meaning>> {
    use Meaning::{Default, Ignored, Is};
    if let Some((_, ours)) = RENAMED.iter().find(|(theirs, _)| *theirs == name) {
        return Ok(Some(Is(ours, value.to_owned())));
    }
    let is_one_of = |classes: &[&str]| classes.iter().any(|class| value.ends_with(class));
    Ok(Some(match name {
        "storage.s3.bucket.name" => Is("store", format!("s3://{value}")),
        "storage.gcs.bucket.name" => Is("store", format!("gs://{value}")),
        "storage.azure.container.name" => Is("store", format!("az://{value}")),
        "storage.s3.path.style.access.enabled" => Is(
            "store.addressing.style",
            if flag(value)? { "path" } else { "virtual" }.to_owned(),
        ),
        "storage.aws.certificate.check.enabled" => Is(
            "store.allow.invalid.certificates",
            (!flag(value)?).to_string(),
        ),
        "storage.aws.checksum.check.enabled" if flag(value)? => {
            Is("store.checksum.algorithm", "sha256".to_owned())
        }
        "storage.aws.checksum.check.enabled" => Default,
        "storage.gcs.credentials.default" => {
            Is("store.skip.signature", (!flag(value)?).to_string())
        }
        "storage.s3.multipart.upload.part.size" | "storage.azure.upload.block.size" => {
            let bytes: u64 = value
                .parse()
                .map_err(|_| invalid("it must be a number of bytes"))?;
            Is(
                "store.part.size",
                format!("{}MiB", bytes.div_ceil(1 << 20).clamp(5, 1024)),
            )
        }
        "storage.backend.class" if is_one_of(&BACKENDS) => Default,
        "storage.backend.class" => {
            return Err(invalid("segue has S3, GCS, Azure and the file system"));
        }
        "segment.format" if value.eq_ignore_ascii_case("kafka") => Default,
        "segment.format" => {
            return Err(invalid(
                "segue stores only Kafka's format, and not Iceberg tables",
            ));
        }
        "storage.aws.credentials.provider.class" if is_one_of(&PROVIDERS) => Ignored,
        "storage.aws.credentials.provider.class" | "storage.aws.credentials.file" => {
            return Err(invalid(
                "segue finds credentials as the AWS CLI does: use a profile, or a credential_process",
            ));
        }
        _ if name.starts_with("storage.proxy.") => {
            return Err(invalid(
                "segue has no SOCKS proxy; store.proxy.url names an HTTP one",
            ));
        }
        _ if IGNORED.iter().any(|start| name.starts_with(start)) => Ignored,
        _ => return Ok(None),
    }))
}
