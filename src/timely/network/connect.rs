//! Connects every pair of processes, in whatever order they start. The higher one dials.

use std::io;
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::Cluster;
use super::link::{Control, Hello, Link, read_frame, write_control};
use crate::timely::failure::Failure;
use crate::timely::pace::Settings;
use crate::{Error, ErrorKind, Result};

const RETRY: Duration = Duration::from_millis(20);
/// How long one attempt to connect may take, and a caller to say who it is.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);

/// A link to each other process.
pub(super) fn connect(
    cluster: &Cluster,
    settings: &Settings,
    failure: &Failure,
) -> Result<Vec<Option<Arc<Link>>>> {
    let Cluster { hosts, process, connect_timeout, peer_timeout, signature } = cluster;
    let own = Hello {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        process: *process,
        processes: hosts.len(),
        workers: settings.workers,
        signature: signature.clone(),
        peer_timeout: *peer_timeout,
    };
    let listener = listen(&hosts[*process]).map_err(|cause| {
        Error::invalid(format_args!("{} cannot listen: {cause}", cluster.name(*process)))
    })?;
    let deadline = Instant::now() + *connect_timeout;
    let mut links = vec![None; hosts.len()];
    while let Some(missing) = (0..hosts.len()).find(|&i| i != *process && links[i].is_none()) {
        let left = deadline.saturating_duration_since(Instant::now());
        let dials = missing < *process;
        let met = if dials { dial(&hosts[missing], &own, left) } else { accept(&listener, &own) };
        let cause = match met {
            Ok((socket, hello)) => {
                check(cluster, &own, &hello, dials.then_some(missing))?;
                let name = cluster.name(hello.process);
                let set = socket.set_read_timeout(Some(*peer_timeout));
                set.map_err(|cause| Error::new(ErrorKind::Local, cause).context(&name))?;
                links[hello.process] = Some(Arc::new(Link {
                    socket,
                    name,
                    timeout: *peer_timeout,
                    peer_timeout: hello.peer_timeout,
                    failure: failure.clone(),
                    is_open: true.into(),
                    subscriber: Default::default(),
                }));
                continue;
            }
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => String::new(),
            Err(cause) => format!(" ({cause})"),
        };
        let peer = cluster.name(missing);
        if settings.stop.load(Ordering::Relaxed) {
            let message = format_args!("stopped while waiting for {peer}");
            return Err(Error::new(ErrorKind::Closed, message));
        } else if Instant::now() >= deadline {
            let timeout = humantime::format_duration(*connect_timeout);
            let message = format_args!("{peer} has not joined within {timeout}{cause}");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        std::thread::sleep(RETRY);
    }
    Ok(links)
}

fn listen(host: &str) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(host)?;
    listener.set_nonblocking(true).map(|()| listener)
}

fn dial(host: &str, own: &Hello, left: Duration) -> io::Result<(TcpStream, Hello)> {
    let mut result = Err(io::Error::other("the name has no address"));
    for address in host.to_socket_addrs()? {
        result = result.or_else(|_| TcpStream::connect_timeout(&address, HANDSHAKE_TIMEOUT));
    }
    // On one machine, a socket can be given the very port that it dials.
    let socket = result?;
    if socket.local_addr()? == socket.peer_addr()? {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    // The peer answers once it has met all lower ones. To hang up sooner would leave it a dead link.
    greet(socket, own, left.max(RETRY))
}

fn accept(listener: &TcpListener, own: &Hello) -> io::Result<(TcpStream, Hello)> {
    greet(listener.accept()?.0, own, HANDSHAKE_TIMEOUT)
}

fn greet(socket: TcpStream, own: &Hello, timeout: Duration) -> io::Result<(TcpStream, Hello)> {
    socket.set_nonblocking(false)?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(timeout))?;
    write_control(&socket, &Control::Hello(own.clone()))?;
    match read_frame(&socket, &mut Vec::new())? {
        Some(Control::Hello(hello)) => Ok((socket, hello)),
        _ => Err(io::Error::other("it does not say who it is")),
    }
}

/// Both ends check, so that both say what is wrong.
fn check(cluster: &Cluster, own: &Hello, peer: &Hello, dialed: Option<usize>) -> Result<()> {
    let Hello { version, process, processes, workers, signature, .. } = peer;
    let may_call = own.process + 1..own.processes;
    let problem = if *version != own.version {
        format!("runs tidelog {version:?}, and this one {:?}", own.version)
    } else if *processes != own.processes {
        format!("has {processes} hosts, and this one {}: give all the same list", own.processes)
    } else if !dialed.map_or(may_call.contains(process), |dialed| dialed == *process) {
        "is not at its place in this one's hosts: give all the same list".to_owned()
    } else if *workers != own.workers {
        format!("has {workers} worker(s), and this one {}: give all the same number", own.workers)
    } else if *signature != own.signature {
        format!("runs {signature:?}, and this one {:?}: give all the same", own.signature)
    } else {
        return Ok(());
    };
    let name = if *process < own.processes { cluster.name(*process) } else { "a process".into() };
    Err(Error::invalid(format_args!("{name} {problem}")))
}
