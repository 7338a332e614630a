//! From a store's error to one line and a kind.

use std::error::Error as StdError;
use std::fmt::Display;
use std::{io, iter};

use object_store::Error as StoreError;

use crate::{Error, ErrorKind};

/// A proxy may answer with a whole web page.
const MAX_MESSAGE_CHARS: usize = 400;

/// Error codes that the AWS, Azure and Google SDKs retry whatever their HTTP status: throttling,
/// and requests that stalled or were corrupted in transit.
const TRANSIENT_CODES: [&str; 22] = [
    "BadDigest",
    "BandwidthLimitExceeded",
    "IDPCommunicationError",
    "IncompleteBody",
    "InternalError",
    "KMS.ThrottlingException",
    "LimitExceededException",
    "OperationTimedOut",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "RequestTimeout",
    "RequestTimeoutException",
    "ServerBusy",
    "ServiceUnavailable",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
    "rateLimitExceeded",
];

/// Error codes that a refresh of the credentials or a correction of the clock resolves.
const EXPIRY_CODES: [&str; 7] = [
    "ExpiredAuthenticationToken",
    "ExpiredToken",
    "ExpiredTokenException",
    "RequestExpired",
    "RequestInTheFuture",
    "RequestTimeTooSkewed",
    "TokenRefreshRequired",
];

/// The exceptions of HDFS for permissions and quotas. Its stores pass them on as text.
const HDFS_REFUSALS: [&str; 4] = [
    "AccessControlException",
    "AuthorizationException",
    "QuotaByStorageTypeExceededException",
    "QuotaExceededException",
];

/// Whether the job has fenced its predecessor, which decides how to treat expired credentials.
#[derive(Clone, Copy)]
pub(crate) enum Phase {
    /// They are `Refused`, so that a bad deployment fails at once.
    Starting,
    /// They are `Unavailable`, since they worked before and may be refreshed.
    Running,
}

enum Failure {
    Transient,
    ExpiredCredentials,
    Permanent,
}

/// Converts `error` to one line about `subject`: `Refused` if a retry cannot help, and otherwise
/// `Unavailable`.
///
/// A missing bucket arrives as `NotFound`, like a missing object. Only this kind tells them apart.
pub(crate) fn convert_error(subject: impl Display, error: &StoreError, phase: Phase) -> Error {
    let kind = match (classify(error), phase) {
        (Failure::Permanent, _) | (Failure::ExpiredCredentials, Phase::Starting) => {
            ErrorKind::Refused
        }
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, format_args!("{subject}: {}", describe(error)))
}

fn classify(error: &StoreError) -> Failure {
    #[cfg(any(feature = "aws", feature = "gcp", feature = "azure"))]
    if let Some(failure) = http::classify(error) {
        return failure;
    }
    let cause = root_cause(error);
    // A bulk delete succeeds as a request, and reports each key's failure only as text.
    let key_code = cause.strip_suffix(')').and_then(|text| text.rsplit_once("(code: "));
    if let Some((_, code)) = key_code {
        let status = code.parse().unwrap_or(if code == "AccessDenied" { 403 } else { 500 });
        return classify_reply(status, code);
    }
    let is_permanent = matches!(
        error,
        StoreError::PermissionDenied { .. }
            | StoreError::Unauthenticated { .. }
            | StoreError::NotImplemented { .. }
            | StoreError::NotSupported { .. }
            | StoreError::InvalidPath { .. }
            | StoreError::UnknownConfigurationKey { .. }
    ) || find::<io::Error>(error).map(classify_io_error)
        == Some(ErrorKind::Refused)
        || HDFS_REFUSALS.iter().any(|name| chain(error).any(|e| e.to_string().contains(name)));
    if is_permanent { Failure::Permanent } else { Failure::Transient }
}

fn classify_reply(status: u16, code: &str) -> Failure {
    match status {
        _ if TRANSIENT_CODES.contains(&code) => Failure::Transient,
        _ if EXPIRY_CODES.contains(&code) => Failure::ExpiredCredentials,
        // Azure and Google answer an expired bearer token so.
        401 => Failure::ExpiredCredentials,
        404 if !matches!(code, "NoSuchBucket" | "ContainerNotFound") => Failure::Transient,
        408 | 409 | 412 | 429 | 499 => Failure::Transient,
        400..=499 | 501 | 507 => Failure::Permanent,
        _ => Failure::Transient,
    }
}

pub(crate) fn classify_io_error(error: &io::Error) -> ErrorKind {
    use io::ErrorKind::*;
    match error.kind() {
        PermissionDenied | StorageFull | QuotaExceeded | FileTooLarge | ReadOnlyFilesystem
        | NotADirectory | IsADirectory | InvalidFilename | Unsupported => ErrorKind::Refused,
        _ => ErrorKind::Unavailable,
    }
}

pub(super) fn describe(error: &StoreError) -> String {
    #[cfg(any(feature = "aws", feature = "gcp", feature = "azure"))]
    if let Some(message) = http::describe(error) {
        return one_line(&message);
    }
    let message = match error {
        StoreError::Generic { source, .. } => source.to_string(),
        other => other.to_string(),
    };
    // Most errors quote their source, and some do not.
    match root_cause(error) {
        cause if message.contains(&cause) => one_line(&message),
        cause => one_line(&format!("{message}: {cause}")),
    }
}

fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(MAX_MESSAGE_CHARS).collect()
}

fn chain(error: &StoreError) -> impl Iterator<Item = &(dyn StdError + 'static)> {
    iter::successors(Some(error as &dyn StdError), |&error| error.source())
}

fn find<E: StdError + 'static>(error: &StoreError) -> Option<&E> {
    chain(error).find_map(|cause| cause.downcast_ref())
}

fn root_cause(error: &StoreError) -> String {
    chain(error).last().unwrap_or(error).to_string()
}

#[cfg(any(feature = "aws", feature = "gcp", feature = "azure"))]
mod http {
    use object_store::RetryError;
    use object_store::client::{HttpError, HttpErrorKind};

    use super::{Failure, StoreError, classify_reply, find, root_cause};

    /// Classifies the failure of an HTTP request, also of one that fetches credentials.
    pub fn classify(error: &StoreError) -> Option<Failure> {
        let request = find::<RetryError>(error)?;
        let transport_error = find::<HttpError>(error).map(HttpError::kind);
        Some(match (request.status(), transport_error) {
            (Some(status), _) => classify_reply(status.as_u16(), get_code(request).unwrap_or("")),
            // With no transport error either, it was a redirect to another region.
            (None, None | Some(HttpErrorKind::InvalidRequest)) => Failure::Permanent,
            (None, Some(_)) => Failure::Transient,
        })
    }

    /// The storage services reply in XML. Credential services may reply in JSON, with the code
    /// under one of several names.
    fn get_code(request: &RetryError) -> Option<&str> {
        let is_known = |word: &&str| {
            super::TRANSIENT_CODES.contains(word) || super::EXPIRY_CODES.contains(word)
        };
        element(request, "Code").or_else(|| request.body()?.split(['"', '#']).find(is_known))
    }

    pub fn describe(error: &StoreError) -> Option<String> {
        let request = find::<RetryError>(error)?;
        if let Some(status) = request.status() {
            let details = ["Code", "Message"].into_iter().filter_map(|name| element(request, name));
            return Some(
                details.fold(status.to_string(), |line, detail| format!("{line}: {detail}")),
            );
        }
        // Nobody answered, so say who was asked. Only the text has that, and a query may be secret.
        let text = request.to_string();
        let url =
            text.split(' ').find_map(|word| url::Url::parse(word).ok().filter(|u| u.has_host()));
        let cause = root_cause(error);
        Some(match url {
            Some(url) => format!("{}: {cause}", url.origin().ascii_serialization()),
            None => cause,
        })
    }

    /// All three clouds explain a failure in a flat XML document.
    fn element<'a>(request: &'a RetryError, name: &str) -> Option<&'a str> {
        request.body()?.split_once(&format!("<{name}>"))?.1.split('<').next()
    }
}
