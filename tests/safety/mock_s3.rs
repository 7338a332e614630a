//! As much of S3 as a job needs, on loopback, with injected errors and a limited upload rate.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

const CHUNK_BYTES: usize = 16 << 10;

pub struct MockS3 {
    address: SocketAddr,
    objects: Mutex<BTreeMap<String, Vec<u8>>>,
    /// Each answers the next request whose method and path contain its text, with a status and a code.
    pub errors: Mutex<VecDeque<(&'static str, u16, &'static str)>>,
    /// In bytes a second, for all uploads together. It is locked while a chunk is received.
    pub upload_rate: Mutex<Option<u32>>,
}

struct Request {
    method: String,
    url: url::Url,
    headers: BTreeMap<String, String>,
    body: Vec<u8>,
}

/// The status, further header lines, and the body.
type Response = (u16, String, Vec<u8>);

impl MockS3 {
    pub fn start() -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (objects, errors, upload_rate) = Default::default();
        let mock = Arc::new(Self {
            address: listener.local_addr().unwrap(),
            objects,
            errors,
            upload_rate,
        });
        let server = mock.clone();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let server = server.clone();
                std::thread::spawn(move || server.serve(&socket));
            }
        });
        mock
    }

    /// Points `command` at this mock, with static credentials. The bucket's name is `bucket`.
    pub fn configure<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("AWS_")) {
            command.env_remove(name);
        }
        command
            .env("AWS_ENDPOINT", format!("http://{}", self.address))
            .env("AWS_ALLOW_HTTP", "true");
        command.env("AWS_ACCESS_KEY_ID", "key").env("AWS_SECRET_ACCESS_KEY", "secret");
        command.env("AWS_REGION", "us-east-1").env("NO_PROXY", "127.0.0.1")
    }

    /// Returns the contents of all objects whose key starts with `prefix`.
    pub fn read_text(&self, prefix: &str) -> String {
        let objects = self.objects.lock();
        let matching = objects.iter().filter(|(key, _)| key.starts_with(prefix));
        matching.map(|(_, bytes)| str::from_utf8(bytes).unwrap()).collect()
    }

    fn serve(&self, mut socket: &TcpStream) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let mut reader = BufReader::new(socket);
        while let Some(request) = self.read_request(&mut reader)? {
            let (status, headers, body) = self.respond(&request);
            let length = body.len();
            let head = format!(
                "HTTP/1.1 {status} X\r\ncontent-length: {length}\r\netag: \"1\"\r\n\
                 last-modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n{headers}\r\n"
            );
            let body = if request.method == "HEAD" { &[][..] } else { &body };
            socket.write_all(&[head.as_bytes(), body].concat())?;
        }
        Ok(())
    }

    fn read_request(&self, reader: &mut BufReader<&TcpStream>) -> io::Result<Option<Request>> {
        let mut lines = reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let Some(first) = lines.next() else { return Ok(None) };
        let [method, target, _] = first.split(' ').collect::<Vec<_>>()[..] else { return Ok(None) };
        let headers: BTreeMap<_, _> = lines
            .filter_map(|line| line.split_once(": ").map(|(k, v)| (k.to_lowercase(), v.to_owned())))
            .collect();
        let mut body = vec![0; headers.get("content-length").map_or(0, |n| n.parse().unwrap())];
        for chunk in body.chunks_mut(CHUNK_BYTES) {
            reader.read_exact(chunk)?;
            let rate = self.upload_rate.lock();
            rate.inspect(|&rate| {
                std::thread::sleep(Duration::from_secs(chunk.len() as u64) / rate)
            });
            parking_lot::MutexGuard::unlock_fair(rate);
        }
        let url = url::Url::parse(&format!("http://mock{target}")).unwrap();
        Ok(Some(Request { method: method.to_owned(), url, headers, body }))
    }

    fn respond(&self, Request { method, url, headers, body }: &Request) -> Response {
        let to_error = |status, code: &str| {
            (status, String::new(), format!("<Error><Code>{code}</Code></Error>").into_bytes())
        };
        let to_xml = |text: String| (200, String::new(), text.into_bytes());
        let key = url.path().trim_start_matches("/bucket").trim_start_matches('/');
        let request_line = format!("{method} {key}");
        let injected = self.errors.lock().pop_front_if(|(text, ..)| request_line.contains(*text));
        if let Some((_, status, code)) = injected {
            return to_error(status, code);
        }
        let (mut objects, query) = (self.objects.lock(), BTreeMap::from_iter(url.query_pairs()));
        match &**method {
            "POST" => {
                let keys = str::from_utf8(body).unwrap().split("<Key>").skip(1);
                let deleted = keys.map(|rest| {
                    let key = rest.split('<').next().unwrap();
                    objects.remove(key);
                    format!("<Deleted><Key>{key}</Key></Deleted>")
                });
                to_xml(format!("<DeleteResult>{}</DeleteResult>", deleted.collect::<String>()))
            }
            "PUT" if headers.contains_key("if-none-match") && objects.contains_key(key) => {
                to_error(412, "PreconditionFailed")
            }
            "PUT" => {
                let source = headers.get("x-amz-copy-source").map(|it| &it["bucket/".len()..]);
                let Some(bytes) = source.map_or(Some(body), |source| objects.get(source)).cloned()
                else {
                    return to_error(404, "NoSuchKey");
                };
                objects.insert(key.to_owned(), bytes);
                to_xml("<CopyObjectResult><ETag>1</ETag></CopyObjectResult>".into())
            }
            _ if query.contains_key("list-type") => {
                let get = |name| query.get(name).map_or("", |value| &**value);
                let listed = objects.iter().filter(|(key, _)| {
                    key.starts_with(get("prefix")) && key.as_str() > get("start-after")
                });
                let contents = listed.map(|(key, bytes)| {
                    format!(
                        "<Contents><Key>{key}</Key><Size>{}</Size>\
                         <LastModified>2026-01-01T00:00:00Z</LastModified></Contents>",
                        bytes.len()
                    )
                });
                to_xml(format!(
                    "<ListBucketResult>{}</ListBucketResult>",
                    contents.collect::<String>()
                ))
            }
            _ => match (objects.get(key), headers.get("range")) {
                (None, _) => to_error(404, "NoSuchKey"),
                (Some(bytes), None) => (200, String::new(), bytes.clone()),
                (Some(bytes), Some(range)) => {
                    let (first, last) = range["bytes=".len()..].split_once('-').unwrap();
                    let [first, last]: [usize; 2] = [first, last].map(|n| n.parse().unwrap());
                    let (last, size) = (last.min(bytes.len() - 1), bytes.len());
                    let header = format!("content-range: bytes {first}-{last}/{size}\r\n");
                    (206, header, bytes[first..=last].to_vec())
                }
            },
        }
    }
}
