use futures::TryStreamExt;
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;

use super::*;

async fn put(location: &Location, name: &str) {
    location.connect(Access::Write).unwrap().put(&name.into(), "data".into()).await.unwrap();
}

async fn names(location: &Location) -> Vec<String> {
    let listing = location.connect(Access::Read).unwrap().list(None);
    listing.map_ok(|object| object.location.to_string()).try_collect().await.unwrap()
}

fn failure(location: impl Into<Location>, access: Access) -> Error {
    location.into().connect(access).unwrap_err()
}

#[tokio::test]
async fn any_directory_name_works_as_text_and_as_a_url() {
    let root = tempfile::tempdir().unwrap();
    for name in
        ["a b", "100%", "%41", "a#1", "a?b", "żółć 日本", "a\\b", "x/y/", "p/../q", "s3://b"]
    {
        let directory = root.path().join(name);
        let location = Location::from(directory.to_str().unwrap());
        put(&location, "log/1").await;
        assert_eq!(fs::read(directory.join("log/1")).unwrap(), b"data", "{name}");
        assert_eq!(location.to_string(), directory.to_str().unwrap());
        assert_eq!(names(&location).await, ["log/1"], "{name}");

        let url = url::Url::from_file_path(&directory).unwrap();
        assert_eq!(names(&url.as_str().into()).await, ["log/1"], "{url}");
    }
}

#[cfg(unix)]
#[tokio::test]
async fn a_relative_directory_starts_at_the_working_directory() {
    let root = tempfile::tempdir().unwrap();
    let up = "../".repeat(std::env::current_dir().unwrap().components().count() - 1);
    put(&format!("{up}.{}/new", root.path().display()).into(), "object").await;
    assert!(root.path().join("new/object").is_file());
}

#[tokio::test]
async fn a_sub_directory_is_inside_its_parent() {
    let root = tempfile::tempdir().unwrap();
    for parent in [root.path().into(), Location::from_store(Arc::new(InMemory::new()), "jobs")] {
        put(&parent.join("é 1%/b"), "object").await;
        assert_eq!(names(&parent).await, ["é 1%/b/object"]);
        assert_eq!(failure(parent.join("../out"), Access::Write).kind(), ErrorKind::Invalid);
    }
    assert_eq!(Location::from("jobs").join("/a").folder(), Some(Path::new("jobs/a")));
}

#[test]
fn reading_creates_nothing_and_a_file_is_no_directory() {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("job");
    let error = failure(&path, Access::Read);
    assert_eq!(error.to_string(), format!("{}: no such directory", path.display()));
    assert!(!path.exists());

    fs::write(&path, "").unwrap();
    assert_eq!(failure(&path, Access::Write).kind(), ErrorKind::Refused);
    assert_eq!(failure(path.join("below"), Access::Write).kind(), ErrorKind::Refused);
}

#[test]
fn a_cloud_url_is_a_bucket_and_a_prefix() {
    for (text, url, path) in [
        ("s3://bucket", "s3://bucket", ""),
        ("gs://bucket/a%20b/me@c/", "gs://bucket", "a b/me@c"),
        ("az://box@me.blob.core.windows.net/é", "az://box@me.blob.core.windows.net", "é"),
    ] {
        let location = Location::from(text);
        assert_eq!((location.to_string().as_str(), location.folder()), (text, None));
        let Place::Cloud(bucket, prefix) = location.place else { panic!("{text} is no cloud") };
        assert_eq!((bucket.url.as_str(), prefix.as_ref()), (url, path));
    }
}

#[test]
fn nonsense_is_named_and_secrets_are_not() {
    for (text, reason) in [
        ("", "empty"),
        ("hdfs://node/job", "unknown scheme `hdfs`"),
        ("s3://", "no bucket"),
        ("s3:/bucket", "no bucket"),
        ("s3://localhost:9000/bucket", "no port"),
        ("s3://bucket/a//b", "empty path segment"),
        ("file://some/directory", "absolute"),
        ("file:///a#b", "%23"),
        ("s3://key:SECRET@bucket/job", "credentials"),
        ("s3://key:SECRET/SECRET@bucket/job", "credentials"),
        ("s3:/key:SECRET@host", "credentials"),
        ("s3:key:SECRET@host", "credentials"),
        ("s3//key:SECRET@host", "credentials"),
        ("S3:\\\\key:SECRET@host", "credentials"),
        ("s3://key:SECRET", "credentials"),
        (" s3://key:SECRET@host", "credentials"),
        ("\"s3://key:SECRET@host\"", "credentials"),
        (" s3://bucket/job", "spaces"),
        ("\u{feff}s3://bucket/job", "spaces"),
        ("s3://bucket/job\r", "spaces"),
        ("s3//bucket/job", "not a valid URL"),
        ("gs://SECRET@bucket", "credentials"),
        ("az://box/job?sig=SECRET", "credentials"),
        #[cfg(not(feature = "aws"))]
        ("s3://bucket/job", "feature `aws`"),
    ] {
        let error = failure(text, Access::Read);
        assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
        assert!(error.to_string().contains(reason), "{error}");
        assert!(!format!("{error} {:?}", Location::from(text)).contains("SECRET"), "{error}");
    }
}

#[test]
fn a_full_disk_is_refused_and_a_timeout_is_not() {
    for (cause, kind) in [
        (io::ErrorKind::StorageFull, ErrorKind::Refused),
        (io::ErrorKind::ReadOnlyFilesystem, ErrorKind::Refused),
        (io::ErrorKind::TimedOut, ErrorKind::Unavailable),
    ] {
        let source = io::Error::new(cause, "two\nlines").into();
        let error = object_store::Error::Generic { store: "test", source };
        let error = convert_error("log/1", &error, Phase::Running);
        assert_eq!((error.kind(), error.to_string().as_str()), (kind, "log/1: two lines"));
    }
}

/// The error of a PUT to a loopback server that answers with `status` and `body`.
#[cfg(feature = "aws")]
async fn get_put_error(status: u16, body: String) -> object_store::Error {
    use std::io::{BufRead, BufReader, Write};

    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let client = object_store::aws::AmazonS3Builder::new()
        .with_endpoint(format!("http://{}", server.local_addr().unwrap()))
        .with_allow_http(true)
        .with_bucket_name("bucket")
        .with_access_key_id("key")
        .with_secret_access_key("secret")
        .with_retry(object_store::RetryConfig { max_retries: 0, ..Default::default() })
        .build()
        .unwrap();
    std::thread::spawn(move || {
        let (mut socket, _) = server.accept().unwrap();
        BufReader::new(&socket).lines().map(Result::unwrap).find(String::is_empty);
        write!(socket, "HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n{body}", body.len())
            .unwrap();
    });
    client.put(&"log/1".into(), "".into()).await.unwrap_err()
}

#[cfg(feature = "aws")]
#[tokio::test]
async fn a_clouds_answer_becomes_a_kind_and_one_line() {
    use ErrorKind::{Refused, Unavailable};

    let to_xml =
        |code| format!("<?xml?>\n<Error><Code>{code}</Code><Message>Why.</Message></Error>");
    let error = get_put_error(404, to_xml("NoSuchBucket")).await;
    let line = convert_error("log/1", &error, Phase::Starting).to_string();
    assert_eq!(line, "log/1: 404 Not Found: NoSuchBucket: Why.");
    let (permanent, transient, expired) = ([Refused; 2], [Unavailable; 2], [Refused, Unavailable]);
    for (status, body, expected) in [
        (301, to_xml("PermanentRedirect"), permanent),
        (400, to_xml("ExpiredToken"), expired),
        (400, to_xml("InvalidArgument"), permanent),
        (400, to_xml("RequestTimeout"), transient),
        (400, to_xml("ThrottlingException"), transient),
        (400, r#"{"__type":"com.amazon#ThrottlingException"}"#.into(), transient),
        (401, to_xml("InvalidAuthenticationInfo"), expired),
        (403, to_xml("RequestTimeTooSkewed"), expired),
        (403, to_xml("SignatureDoesNotMatch"), permanent),
        (404, to_xml("NoSuchBucket"), permanent),
        (404, to_xml("NoSuchKey"), transient),
        (409, to_xml("ConditionalRequestConflict"), transient),
        (429, to_xml("TooManyRequests"), transient),
        (501, to_xml("NotImplemented"), permanent),
        (503, to_xml("SlowDown"), transient),
        (507, to_xml("XMinioStorageFull"), permanent),
    ] {
        let error = get_put_error(status, body.clone()).await;
        let kinds = [Phase::Starting, Phase::Running].map(|p| convert_error("", &error, p).kind());
        assert_eq!(kinds, expected, "{status} {body}");
    }
}
