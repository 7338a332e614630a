//! One connection, which carries timely's bytes, heartbeats and the reason why a process ends.
//!
//! A frame is a kind byte, a big-endian `u32` length and that many bytes.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::OnceLock;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::timely::failure::Failure;
use crate::timely::pace::HEARTBEAT;
use crate::timely::plan::Plan;
use crate::{Error, ErrorKind, Result, Ticket};

const DATA: u8 = 0xD1;
const CONTROL: u8 = 0xC1;
/// A start has at most two plans and a ticket.
const MAX_START_FRAMES: usize = 3;
pub(super) const MAX_FRAME: usize = 16 << 20;

#[derive(Serialize, Deserialize)]
pub(super) enum Control {
    Hello(Hello),
    Plan(Plan),
    Ticket(Box<Ticket>),
    Heartbeat,
    /// The last frame, with the error that stopped the sender, if any did.
    End(Option<(ErrorKind, String)>),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Hello {
    pub version: String,
    pub process: usize,
    pub processes: usize,
    pub workers: u32,
    pub signature: String,
    pub peer_timeout: Duration,
}

pub(super) fn write_control(socket: &TcpStream, control: &Control) -> io::Result<()> {
    write_frame(socket, CONTROL, &postcard::to_vec(control).map_err(io::Error::other)?)
}

fn write_frame(mut socket: &TcpStream, kind: u8, bytes: &[u8]) -> io::Result<()> {
    socket.write_all(&[&[kind][..], &(bytes.len() as u32).to_be_bytes(), bytes].concat())
}

/// Gives a control frame, or appends a data frame to `data`.
pub(super) fn read_frame(
    mut socket: &TcpStream,
    data: &mut Vec<u8>,
) -> io::Result<Option<Control>> {
    let mut head = [0; 5];
    socket.read_exact(&mut head)?;
    let [kind, len @ ..] = head;
    let (len, start) = (u32::from_be_bytes(len) as usize, data.len());
    let foreign = || io::Error::other("it does not speak tidelog's protocol");
    if ![DATA, CONTROL].contains(&kind) || len > MAX_FRAME {
        return Err(foreign());
    }
    data.resize(start + len, 0);
    socket.read_exact(&mut data[start..]).inspect_err(|_| data.truncate(start))?;
    if kind == DATA {
        return Ok(None);
    }
    postcard::from_bytes(&data.split_off(start)).map(Some).map_err(|_| foreign())
}

pub(super) struct Link {
    pub socket: TcpStream,
    /// The peer, for messages.
    pub name: String,
    /// How long this process waits for the peer, and the peer for this process.
    pub timeout: Duration,
    pub peer_timeout: Duration,
    pub failure: Failure,
    /// Whether frames may still be sent. It is held while one is.
    pub is_open: Mutex<bool>,
    pub subscriber: OnceLock<SyncSender<Control>>,
}

impl Link {
    pub fn send(&self, bytes: &[u8]) {
        self.write(|socket| write_frame(socket, DATA, bytes));
    }

    pub fn tell(&self, control: &Control) {
        self.write(|socket| write_control(socket, control));
    }

    pub fn end(&self) {
        let cause = self.failure.check().err().map(|cause| (cause.kind(), cause.to_string()));
        let mut is_open = self.is_open.lock();
        if std::mem::take(&mut *is_open) {
            let _ = write_control(&self.socket, &Control::End(cause));
            let _ = self.socket.shutdown(Shutdown::Write);
        }
    }

    /// A broken connection is left for the reader to report, which may yet find the peer's reason.
    fn write(&self, write: impl FnOnce(&TcpStream) -> io::Result<()>) {
        let mut is_open = self.is_open.lock();
        *is_open = *is_open && write(&self.socket).is_ok();
    }

    /// Sends heartbeats until the link ends, and ends it as soon as this process fails.
    pub fn beat(&self) {
        let (period, mut due) = (self.peer_timeout / 8, Instant::now());
        while *self.is_open.lock() {
            if self.failure.check().is_err() {
                return self.end();
            } else if Instant::now() >= due {
                due = Instant::now() + period;
                self.tell(&Control::Heartbeat);
            }
            std::thread::park_timeout(period.min(HEARTBEAT));
        }
    }

    /// Returns the plans and the ticket that the peer sends.
    pub fn subscribe(&self) -> Receiver<Control> {
        let (sender, receiver) = sync_channel(MAX_START_FRAMES);
        let _ = self.subscriber.set(sender);
        receiver
    }

    /// Like [`read_frame`], with the peer's failure or silence as an error.
    pub fn receive(&self, data: &mut Vec<u8>) -> Result<Option<Control>> {
        let cause = match read_frame(&self.socket, data) {
            Ok(Some(Control::End(Some((kind, cause))))) => {
                Error::new(kind, format_args!("{} failed: {cause}", self.name))
            }
            Ok(Some(control @ (Control::Plan(_) | Control::Ticket(_)))) => {
                let _ = self.subscriber.get().map(|subscriber| subscriber.try_send(control));
                return Ok(None);
            }
            Ok(frame) => return Ok(frame),
            Err(cause) => match cause.kind() {
                io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
                    let timeout = humantime::format_duration(self.timeout);
                    self.lost(&format!("has been silent for {timeout}"))
                }
                io::ErrorKind::UnexpectedEof => self.lost("has gone"),
                _ => self.lost(&format!("has gone ({cause})")),
            },
        };
        // This frees a writer that the peer no longer reads from.
        let _ = self.socket.shutdown(Shutdown::Both);
        Err(cause)
    }

    pub fn lost(&self, what: &str) -> Error {
        let message = format_args!("{} {what}; start all processes again", self.name);
        Error::new(ErrorKind::Unavailable, message)
    }
}
