//! Connections between the processes of a job.
//!
//! Timely's own set-up prints, waits for ever, and panics when a peer goes. So the sockets are made
//! here, and timely gets a stream that carries heartbeats and always ends cleanly.

mod channel;
mod connect;
mod link;

use std::any::Any;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use timely::communication::allocator::zero_copy::initialize::initialize_networking_from_sockets;
use timely::communication::allocator::{ProcessBuilder, Thread};
use timely::communication::{Allocator, Hooks};

use super::failure::Failure;
use super::pace::Settings;
use super::plan::Plan;
use super::startup::receive;
use crate::job::PreparedJob;
use crate::options::check_duration;
use crate::{Error, Job, Result, block_on};
use channel::Channel;
use link::{Control, Link};

/// The processes that run a job together, and which of them this one is.
///
/// Their connections are neither authenticated nor encrypted: use a network that you trust.
#[derive(Clone, Debug)]
#[must_use]
pub struct Cluster {
    hosts: Vec<String>,
    process: usize,
    connect_timeout: Duration,
    peer_timeout: Duration,
    signature: String,
}

impl Cluster {
    /// `hosts` has a `host:port` for each process, in the same order for all. This one listens on
    /// `hosts[process]`.
    pub fn new(hosts: impl IntoIterator<Item = impl Into<String>>, process: usize) -> Self {
        Self {
            hosts: hosts.into_iter().map(Into::into).collect(),
            process,
            connect_timeout: Duration::from_secs(60),
            peer_timeout: Duration::from_secs(10),
            signature: String::new(),
        }
    }

    /// How long to wait for the other processes to start. Default 1 minute.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// How long a process may be silent before this one gives up. Heartbeats have threads of their
    /// own, so a busy process is not a silent one. Default 10 seconds.
    pub fn peer_timeout(mut self, timeout: Duration) -> Self {
        self.peer_timeout = timeout;
        self
    }

    /// Says in a line what this process runs: a version of the program and its input, say.
    /// Processes that say different things refuse each other, before they open the job.
    pub fn signature(mut self, signature: impl Into<String>) -> Self {
        self.signature = signature.into();
        self
    }

    fn check(&self) -> Result<()> {
        let Self { hosts, process, .. } = self;
        if *process >= hosts.len() {
            return Err(Error::invalid(format_args!(
                "there is no process {process} among {} host(s): they are numbered from 0",
                hosts.len()
            )));
        }
        for (index, host) in hosts.iter().enumerate() {
            if host.rsplit_once(':').is_none_or(|(_, port)| port.parse::<u16>().is_err()) {
                return Err(Error::invalid(format_args!("host {host:?} is not host:port")));
            } else if hosts[..index].contains(host) {
                return Err(Error::invalid(format_args!("host {host:?} is listed twice")));
            }
        }
        check_duration("connect_timeout", self.connect_timeout)?;
        check_duration("peer_timeout", self.peer_timeout)
    }

    fn name(&self, process: usize) -> String {
        format!("process {process} ({})", self.hosts[process])
    }
}

/// Makes a worker's end of timely's channels, on the worker's thread.
pub(super) type Seat = Box<dyn FnOnce() -> Allocator + Send>;

/// Dropping it tells the peers that this process has ended, and why.
pub(super) struct Network {
    process: usize,
    /// By process, with none for this one.
    links: Vec<Option<Arc<Link>>>,
    peers: Vec<Peer>,
    /// Whether the last plan that was sent was complete.
    has_sent_plan: bool,
    heartbeats: Vec<JoinHandle<()>>,
}

/// Another process, during the start.
struct Peer {
    process: usize,
    name: String,
    /// Its plans, and then the ticket if it is process 0.
    controls: Receiver<Control>,
    plan: Plan,
}

impl Network {
    pub fn connect(
        cluster: Option<&Cluster>,
        settings: &Settings,
        failure: &Failure,
    ) -> Result<Self> {
        let (peers, heartbeats) = Default::default();
        let mut network =
            Self { process: 0, links: vec![None], peers, has_sent_plan: false, heartbeats };
        let Some(cluster) = cluster else { return Ok(network) };
        cluster.check()?;
        network.process = cluster.process;
        if cluster.hosts.len() > 1 {
            network.links = connect::connect(cluster, settings, failure)?;
        }
        for (process, link) in network.links.iter().enumerate() {
            let Some(link) = link.clone() else { continue };
            let (name, controls) = (link.name.clone(), link.subscribe());
            network.peers.push(Peer { process, name, controls, plan: Plan::default() });
            let thread = thread::Builder::new().name("tidelog-heartbeat".into());
            network.heartbeats.push(thread.spawn(move || link.beat()).map_err(Error::no_thread)?);
        }
        Ok(network)
    }

    pub fn count_processes(&self) -> u32 {
        self.links.len() as u32
    }

    /// Sends `plan` to all processes and compares it with theirs, unless a complete one has been
    /// exchanged. Returns whether all are complete. Timely's network threads must be running.
    pub fn exchange_plans(&mut self, plan: Plan, failure: &Failure) -> Result<bool> {
        if !std::mem::replace(&mut self.has_sent_plan, plan.is_complete) {
            let control = Control::Plan(plan.clone());
            self.links.iter().flatten().for_each(|link| link.tell(&control));
        }
        for peer in &mut self.peers {
            if !peer.plan.is_complete {
                let Control::Plan(plan) = receive(&peer.controls, failure)? else {
                    return Err(out_of_order_error(peer));
                };
                peer.plan = plan;
            }
            plan.check_process(&peer.plan, &peer.name)?;
        }
        Ok(plan.is_complete && self.peers.iter().all(|peer| peer.plan.is_complete))
    }

    /// Process 0 starts the run, and the others join it, so that all restore the same checkpoint.
    pub fn open(&self, job: PreparedJob, failure: &Failure) -> Result<Job> {
        if let Some(leader) = self.peers.iter().find(|peer| peer.process == 0) {
            let Control::Ticket(ticket) = receive(&leader.controls, failure)? else {
                return Err(out_of_order_error(leader));
            };
            return block_on(job.set_role(|job| job.join(*ticket, self.process as u32)).open());
        }
        // A peer that has failed meanwhile could not join.
        failure.check()?;
        let job = block_on(job.set_role(|job| job.writers(self.count_processes())).open())?;
        let ticket = Control::Ticket(Box::new(job.ticket()));
        self.links.iter().flatten().for_each(|link| link.tell(&ticket));
        Ok(job)
    }

    /// A seat for each worker, and timely's network threads. Dropping those waits for the peers to
    /// end.
    pub fn seats(&self, workers: u32) -> Result<(Vec<Seat>, Box<dyn Any>)> {
        fn seats<B: Send + 'static>(builders: Vec<B>, build: fn(B) -> Allocator) -> Vec<Seat> {
            builders.into_iter().map(|builder| Box::new(move || build(builder)) as Seat).collect()
        }
        let (workers, hooks) = (workers as usize, Hooks::default());
        let local = ProcessBuilder::new_typed_vector(workers, hooks.refill.clone(), None);
        Ok(match (self.links.len(), workers) {
            (1, 1) => (seats(vec![()], |()| Allocator::Thread(Thread::default())), Box::new(())),
            (1, _) => (seats(local, |local| Allocator::Process(local.build())), Box::new(())),
            _ => {
                let channels =
                    self.links.iter().map(|link| link.clone().map(Channel::new)).collect();
                let (builders, threads) = initialize_networking_from_sockets(
                    local,
                    channels,
                    self.process,
                    workers,
                    hooks,
                )
                .map_err(Error::no_thread)?;
                (seats(builders, |tcp| Allocator::Tcp(tcp.build())), Box::new(threads))
            }
        })
    }
}

fn out_of_order_error(peer: &Peer) -> Error {
    Error::invalid(format_args!("{} does not follow the order of a start", peer.name))
}

impl Drop for Network {
    fn drop(&mut self) {
        self.links.iter().flatten().for_each(|link| link.end());
        for heartbeat in self.heartbeats.drain(..) {
            heartbeat.thread().unpark();
            let _ = heartbeat.join();
        }
    }
}
