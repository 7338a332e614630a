//! A read-only web page of a job's checkpoints, with Prometheus text at `/metrics`.
//!
//! ```
//! # let directory = tempfile::tempdir().unwrap();
//! let job = tidelog::block_on(tidelog::Job::builder(directory.path()).open())?;
//! // A port on loopback; 0 takes any that is free.
//! let monitor = job.monitor(0)?;
//! println!("http://{}", monitor.address());
//! # Ok::<(), tidelog::Error>(())
//! ```

mod prometheus;
mod server;
mod status;
mod watched;

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::str::FromStr;
use std::sync::Arc;

use tokio::runtime::Runtime;

use crate::{Error, ErrorKind, Job, Result};
use server::Site;
use watched::Watched;

/// Where to listen. A bare port is on loopback. As text: `8081`, `localhost:8081`, `0.0.0.0:8081`
/// or `[::1]:8081`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address(SocketAddr);

impl From<u16> for Address {
    fn from(port: u16) -> Self {
        Self((Ipv4Addr::LOCALHOST, port).into())
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self(address)
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let port = text.strip_prefix("localhost:").unwrap_or(text).parse::<u16>();
        port.map(Self::from).or_else(|_| text.parse().map(Self)).map_err(|_| {
            Error::invalid(format_args!("{text:?} is not a port, or an IP address with a port"))
        })
    }
}

/// Serves the page, on a thread of its own, until it is dropped. It does not keep the job running.
///
/// There is no authentication: whoever can reach the address sees the job's location, options and
/// figures, though none of its state.
#[must_use = "the page is served only until this is dropped"]
pub struct Monitor {
    address: SocketAddr,
    site: Arc<Site>,
    runtime: Option<Runtime>,
}

impl Monitor {
    /// Listens, with no job to [show](Self::show) yet. Opening a job fences the run before it, so
    /// bind first where a port that is taken must not stop that run.
    pub fn bind(address: impl Into<Address>) -> Result<Self> {
        let Address(asked) = address.into();
        let failed =
            |cause| Error::new(ErrorKind::Local, format_args!("cannot listen on {asked}: {cause}"));
        let listener = TcpListener::bind(asked).map_err(failed)?;
        listener.set_nonblocking(true).map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        let (site, runtime) =
            (Arc::new(Site::new(address)), crate::executor::runtime("tidelog-ui")?);
        let handle = runtime.handle().clone();
        let monitor = Self { address, site: site.clone(), runtime: Some(runtime) };
        let _entered = handle.enter();
        let listener = tokio::net::TcpListener::from_std(listener).map_err(failed)?;
        handle.spawn(site.clone().serve(listener));
        handle.spawn(site.sample());
        Ok(monitor)
    }

    /// Shows this job, in place of any other.
    pub fn show(&self, job: &Job) {
        *self.site.job.lock() = Some(Arc::new(Watched::new(job)));
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Job {
    /// Serves the [monitoring page](crate::monitor) for this process of the job.
    pub fn monitor(&self, address: impl Into<Address>) -> Result<Monitor> {
        Monitor::bind(address).inspect(|monitor| monitor.show(self))
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        // A plain drop would block, which panics on an async thread.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl std::fmt::Debug for Monitor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Monitor({})", self.address)
    }
}
