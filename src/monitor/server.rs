//! Connections, routes, and who is refused.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{self, HeaderValue};
use hyper::http::uri::Authority;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::watched::{SAMPLE_INTERVAL, Watched};
use super::{prometheus, status};

/// More wait in the operating system's queue.
const MOST_CONNECTIONS: usize = 32;
/// A connection serves one request, and a client that stalls gives up its place after this long.
const CONNECTION_DEADLINE: Duration = Duration::from_secs(10);
const MOST_HEADER_BYTES: usize = 64 << 10;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

const TEXT: &str = "text/plain; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const STYLE: &str = "text/css; charset=utf-8";
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                      img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

const ASSETS: [(&str, &str, &str); 7] = [
    ("/", "text/html; charset=utf-8", include_str!("assets/index.html")),
    ("/page.css", STYLE, include_str!("assets/page.css")),
    ("/page.js", SCRIPT, include_str!("assets/page.js")),
    ("/plots.js", SCRIPT, include_str!("assets/plots.js")),
    ("/units.js", SCRIPT, include_str!("assets/units.js")),
    ("/uPlot.min.css", STYLE, include_str!("assets/uPlot.min.css")),
    ("/uPlot.iife.min.js", SCRIPT, include_str!("assets/uPlot.iife.min.js")),
];

pub(super) struct Site {
    pub job: Mutex<Option<Arc<Watched>>>,
    on_loopback: bool,
}

impl Site {
    pub fn new(address: SocketAddr) -> Self {
        Self { job: Mutex::default(), on_loopback: address.ip().to_canonical().is_loopback() }
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        while let Ok(place) = places.clone().acquire_owned().await {
            // Such as too many open files, which passes.
            let Ok((stream, _)) = listener.accept().await else {
                sleep(ACCEPT_RETRY).await;
                continue;
            };
            let site = self.clone();
            let service = service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(site.answer(&request)))
            });
            let connection = http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(MOST_HEADER_BYTES)
                .serve_connection(TokioIo::new(stream), service);
            tokio::spawn(async move {
                let _ = timeout(CONNECTION_DEADLINE, connection).await;
                drop(place);
            });
        }
    }

    pub async fn sample(self: Arc<Self>) {
        loop {
            self.watched().inspect(|job| job.sample());
            sleep(SAMPLE_INTERVAL).await;
        }
    }

    fn watched(&self) -> Option<Arc<Watched>> {
        self.job.lock().clone()
    }

    fn answer<B>(&self, request: &Request<B>) -> Response<String> {
        // Or a web site could point its own name at loopback, and read this one.
        if self.on_loopback && !request.headers().get(header::HOST).is_some_and(names_loopback) {
            return respond(StatusCode::FORBIDDEN, TEXT, "ask for this page as localhost\n");
        }
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            let mut refusal = respond(StatusCode::METHOD_NOT_ALLOWED, TEXT, "it is read-only\n");
            refusal.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
            return refusal;
        }
        let of_job = |kind, render: fn(&Watched) -> String| match self.watched() {
            Some(job) => respond(StatusCode::OK, kind, render(&job)),
            None => respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, "the job is not open yet\n"),
        };
        match request.uri().path() {
            "/metrics" => of_job("text/plain; version=0.0.4; charset=utf-8", prometheus::text),
            "/status.json" => of_job("application/json", status::json),
            path => match ASSETS.iter().find(|(name, ..)| *name == path) {
                Some(&(_, kind, content)) => respond(StatusCode::OK, kind, content),
                None => respond(StatusCode::NOT_FOUND, TEXT, "there is no such page\n"),
            },
        }
    }
}

/// Any port will do, since a tunnel may have changed it.
fn names_loopback(host: &HeaderValue) -> bool {
    Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
    })
}

fn respond(status: StatusCode, kind: &'static str, body: impl Into<String>) -> Response<String> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
    response.headers_mut().extend(headers);
    response
}
