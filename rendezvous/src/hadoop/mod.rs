//! HDFS, by its native protocol or through WebHDFS. The two lay out their files alike.
//!
//! A file is visible, and empty, while it is being written. So a value is written under a
//! temporary name and then renamed.

#[cfg(feature = "hdfs")]
pub(crate) mod native;
mod private;
#[cfg(feature = "webhdfs")]
pub(crate) mod web;

use url::Url;

use crate::error::{Result, StoreError, StoreErrorKind, excerpt};
use crate::open::decode;

/// The mode of a file that holds no key. A folder that we make keeps other users from it.
const READABLE: u32 = 0o644;

/// The URL's folder, with no slash at the end.
fn folder(url: &Url) -> Result<String> {
    let path = decode(url.path())?;
    if path.contains(':') {
        return Err(StoreError::invalid("HDFS allows no colon in a path"));
    }
    Ok(path.split('/').filter(|part| !part.is_empty()).flat_map(|part| ["/", part]).collect())
}

fn user(url: &Url) -> Result<Option<String>> {
    Ok(Some(decode(url.username())?).filter(|user| !user.is_empty()))
}

fn short_name(class: &str) -> &str {
    class.rsplit(['.', '$']).next().unwrap_or(class)
}

fn means_absent(class: &str) -> bool {
    short_name(class) == "FileNotFoundException"
}

/// The error for a Java exception that a server sent.
fn exception(class: &str, message: &str) -> StoreError {
    let class = short_name(class);
    let kind = match class {
        "AccessControlException"
        | "AuthorizationException"
        | "AuthenticationException"
        | "SecurityException"
        | "InvalidToken"
        | "SaslException" => StoreErrorKind::Denied,
        "IllegalArgumentException"
        | "HadoopIllegalArgumentException"
        | "InvalidPathException"
        | "ParentNotDirectoryException"
        | "FileAlreadyExistsException"
        | "UnsupportedOperationException"
        | "NSQuotaExceededException"
        | "DSQuotaExceededException"
        | "PathComponentTooLongException"
        | "MaxDirectoryItemsExceededException" => StoreErrorKind::Invalid,
        // Standby, safe mode, and the plain IOException of a cluster that has no DataNode yet.
        _ => StoreErrorKind::Unavailable,
    };
    // A standby NameNode that is shown a token wraps its StandbyException in a SecurityException.
    let kind =
        if message.contains("StandbyException") { StoreErrorKind::Unavailable } else { kind };
    StoreError::new(kind, format!("{}: {}", excerpt(class), excerpt(message)))
}
