//! From the user's text to a location.

use std::path::Path;

use object_store::path::Path as ObjectPath;
use url::{Position, Url};

use super::cloud::{Bucket, Cloud};
use super::{Location, Place};

/// Schemes that make a URL of any text that starts with them and a colon.
const CLOUD_SCHEMES: [&str; 6] = ["s3", "s3a", "gs", "az", "abfs", "abfss"];

pub(super) fn location(text: &str) -> Location {
    // A URL that was pasted with spaces, quotes or a byte-order mark must not become a directory.
    let unpadded = text.trim_start_matches(|c: char| !c.is_alphanumeric() && !"/.".contains(c));
    let Some((scheme, rest)) = split_scheme(unpadded) else { return Path::new(text).into() };
    let redacted = redact(scheme, rest);
    let place = if redacted != rest {
        Place::Invalid("a URL takes no credentials or options; set them in the environment".into())
    } else if unpadded != text || text.trim_end() != text {
        Place::Invalid("remove the spaces or other characters around the URL".into())
    } else {
        url(text).unwrap_or_else(Place::Invalid)
    };
    Location::new(format!("{}{redacted}", &text[..text.len() - rest.len()]), place)
}

/// Splits text that is meant as a URL, even a mistyped one, into its scheme and what follows the
/// colon.
fn split_scheme(text: &str) -> Option<(&str, &str)> {
    let is_cloud = |scheme: &str| CLOUD_SCHEMES.iter().any(|s| s.eq_ignore_ascii_case(scheme));
    let without_colon = text.find("//").map(|index| text.split_at(index));
    let with_colon = text.split_once(':').filter(|(scheme, rest)| {
        is_cloud(scheme.trim_end()) || is_scheme(scheme) && rest.starts_with('/')
    });
    with_colon.or(without_colon.filter(|(scheme, _)| is_cloud(scheme)))
}

/// A single letter is a Windows drive.
fn is_scheme(text: &str) -> bool {
    text.len() > 1
        && text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
}

/// Replaces the user, password and query in what follows `scheme:` by asterisks.
///
/// This works on the text because a URL with a secret in it often does not parse: keys have slashes.
fn redact(scheme: &str, rest: &str) -> String {
    let after_slashes = rest.trim_start_matches(['/', '\\', ' ']);
    let slashes = &rest[..rest.len() - after_slashes.len()];
    let authority = after_slashes.split('/').next().unwrap_or_default();
    let is_path = scheme.eq_ignore_ascii_case("file") && slashes != "//";
    let has_password =
        authority.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err());
    // Azure's `container@account` is no credential.
    let has_user = authority.contains(':') || (authority.contains('@') && scheme != "az");
    let rest = match rest.rsplit_once('@') {
        _ if is_path => rest.to_owned(),
        Some((_, host_and_path)) if has_user => format!("{slashes}***@{host_and_path}"),
        None if has_password => format!("{slashes}***"),
        _ => rest.to_owned(),
    };
    match rest.split_once('?') {
        Some((before, _)) => format!("{before}?***"),
        None => rest,
    }
}

fn url(text: &str) -> Result<Place, String> {
    let url = Url::parse(text).map_err(|error| format!("not a valid URL: {error}"))?;
    if url.query().is_some() || url.fragment().is_some() {
        return Err("in a URL, write `#` as %23 and `?` as %3F".into());
    }
    let cloud = match url.scheme() {
        "file" => {
            let relative = |()| "a file URL needs an absolute path: file:///some/directory".into();
            return url.to_file_path().map(Place::Directory).map_err(relative);
        }
        "s3" => Cloud::Aws,
        "gs" => Cloud::Gcp,
        "az" => Cloud::Azure,
        other => {
            return Err(format!(
                "unknown scheme `{other}`; use a directory, file://, s3://, gs:// or az://"
            ));
        }
    };
    if url.host().is_none() {
        return Err(format!("it names no bucket; write {}://bucket/prefix", url.scheme()));
    }
    if url.port().is_some() {
        return Err("a bucket has no port; set the endpoint in the environment".into());
    }
    let prefix = ObjectPath::from_url_path(url.path()).map_err(|error| error.to_string())?;
    Ok(Place::Cloud(Bucket { cloud, url: url[..Position::BeforePath].to_owned() }, prefix))
}
