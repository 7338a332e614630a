//! A model of Kafka's transactions, as a proxy in front of librdkafka's mock cluster.
//!
//! The mock accepts every transactional request, but fences no one, forgets the offsets in a
//! transaction, and shows all records to read-committed consumers. This adds those three rules. It
//! can also hold a commit at its worst moments, and hide partitions.

use std::collections::{HashMap, HashSet};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::spawn;

use bytes::{Buf, BufMut};
use parking_lot::{Condvar, Mutex, MutexGuard};
use tidelog::kafka::rdkafka::types::RDKafkaApiKey as Api;

/// The versions that the mock must be held to, which are those parsed here.
pub const VERSIONS: [(Api, i16); 8] = [
    (Api::Produce, 3),
    (Api::Fetch, 4),
    (Api::Metadata, 4),
    (Api::OffsetFetch, 1),
    (Api::FindCoordinator, 1),
    (Api::InitProducerId, 1),
    (Api::EndTxn, 1),
    (Api::TxnOffsetCommit, 0),
];
const INVALID_PRODUCER_EPOCH: i16 = 47;

#[derive(Clone, Copy, PartialEq)]
pub enum Moment {
    /// The records are written, and the request to commit them is on its way.
    BeforeCommit,
    /// They are committed, and the reply is on its way.
    AfterCommit,
}

#[derive(Default)]
pub struct State {
    /// The producer that holds each transactional id. The mock makes a new one for each start.
    holders: HashMap<String, i64>,
    open: HashMap<i64, Transaction>,
    /// By producer and checksum.
    committed: HashSet<(i64, u32)>,
    /// By group. Transactions here have only one partition's offset for each.
    offsets: HashMap<String, i64>,
    pub commits: usize,
    /// How many transactions were open when their producer was fenced.
    pub aborted: usize,
    /// Holds the next commit at this moment. It is `None` again once one is held.
    pub hold_at: Option<Moment>,
    releases: u64,
    pub hidden_partitions: i32,
}

#[derive(Default)]
struct Transaction {
    checksums: Vec<u32>,
    offsets: HashMap<String, i64>,
}

pub struct Coordinator {
    pub address: SocketAddr,
    mock: SocketAddr,
    pub state: Mutex<State>,
    released: Condvar,
}

impl Coordinator {
    pub fn start(mock: SocketAddr) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, state, released) =
            (listener.local_addr().unwrap(), <_>::default(), <_>::default());
        let coordinator = Arc::new(Self { address, mock, state, released });
        let this = coordinator.clone();
        spawn(move || {
            for client in listener.incoming().flatten() {
                let this = this.clone();
                spawn(move || this.serve(client));
            }
        });
        coordinator
    }

    /// Lets the commits that are held go on.
    pub fn release(&self) {
        self.state.lock().releases += 1;
        self.released.notify_all();
    }

    fn serve(&self, mut client: TcpStream) -> io::Result<()> {
        let mut mock = TcpStream::connect(self.mock)?;
        client.set_nodelay(true).and(mock.set_nodelay(true))?;
        loop {
            let request = receive(&mut client)?;
            let mut forward = || send(&mut mock, &request).and_then(|()| receive(&mut mock));
            let (api, mut body) = ((&request[..]).get_i16(), &request[8..]);
            let _client_id = string(&mut body);
            let response = match VERSIONS.iter().find(|(known, _)| *known as i16 == api) {
                Some((Api::EndTxn, _)) => self.end(body, forward()?),
                Some(&(api, _)) => self.observe(api, body, forward()?),
                None => forward()?,
            };
            send(&mut client, &response)?;
        }
    }

    fn end(&self, mut request: &[u8], mut response: Vec<u8>) -> Vec<u8> {
        let (id, producer, _epoch) = (string(&mut request), request.get_i64(), request.get_i16());
        assert_eq!(request.get_u8(), 1, "only commits are modelled");
        let mut state = self.state.lock();
        self.hold(&mut state, Moment::BeforeCommit);
        if state.holders[&id] != producer {
            response[8..].copy_from_slice(&INVALID_PRODUCER_EPOCH.to_be_bytes());
        } else if let Some(Transaction { checksums, offsets }) = state.open.remove(&producer) {
            state.committed.extend(checksums.into_iter().map(|checksum| (producer, checksum)));
            state.offsets.extend(offsets);
            state.commits += 1;
            self.hold(&mut state, Moment::AfterCommit);
        }
        response
    }

    fn hold(&self, state: &mut MutexGuard<State>, moment: Moment) {
        if state.hold_at.take_if(|at| *at == moment).is_some() {
            let releases = state.releases;
            self.released.wait_while(state, |state| state.releases == releases);
        }
    }

    /// Notes a request, and corrects the mock's response, which begins with a correlation id.
    fn observe(&self, api: Api, mut request: &[u8], mut response: Vec<u8>) -> Vec<u8> {
        let (mut state, request) = (self.state.lock(), &mut request);
        match api {
            Api::InitProducerId => {
                let fenced = state.holders.insert(string(request), (&response[10..]).get_i64());
                let open = fenced.and_then(|producer| state.open.remove(&producer));
                state.aborted += usize::from(open.is_some());
            }
            Api::Produce if !string(request).is_empty() => {
                request.advance(6);
                for _ in 0..request.get_i32() {
                    string(request);
                    for _ in 0..request.get_i32() {
                        request.advance(4);
                        let (producer, checksum) = identify(blob(request));
                        state.open.entry(producer).or_default().checksums.push(checksum);
                    }
                }
            }
            Api::TxnOffsetCommit => {
                let (_id, group, producer) = (string(request), string(request), request.get_i64());
                request.advance(6);
                string(request);
                let offset = (&request[8..]).get_i64();
                state.open.entry(producer).or_default().offsets.insert(group, offset);
            }
            Api::OffsetFetch => {
                if let Some(offset) = state.offsets.get(&string(request)) {
                    let at = 18 + string(&mut &response[8..]).len();
                    response[at..at + 8].copy_from_slice(&offset.to_be_bytes());
                }
            }
            Api::Fetch => return read_committed(&state, &response),
            Api::Metadata => {
                hide_partitions(&mut response, state.hidden_partitions);
                self.redirect(&mut response);
            }
            Api::FindCoordinator => self.redirect(&mut response),
            _ => {}
        }
        response
    }

    fn redirect(&self, response: &mut [u8]) {
        let [from, to] = [self.mock, self.address]
            .map(|at| [&b"127.0.0.1"[..], &u32::from(at.port()).to_be_bytes()].concat());
        if let Some(at) = response.windows(from.len()).position(|window| window == from) {
            response[at..at + to.len()].copy_from_slice(&to);
        }
    }
}

/// Holds back the batches of open transactions, and lists those of aborted ones for the consumer to
/// drop. The mock gives one batch for each partition.
fn read_committed(state: &State, mut rest: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    let copy = |out: &mut Vec<u8>, rest: &mut &[u8], count| {
        out.put_slice(rest.split_off(..count).unwrap());
        (&out[out.len() - 4..]).get_i32()
    };
    for _ in 0..copy(&mut out, &mut rest, 12) {
        let name = string(&mut { rest }).len();
        for _ in 0..copy(&mut out, &mut rest, 6 + name) {
            copy(&mut out, &mut rest, 22);
            rest.advance(4);
            let mut batch = blob(&mut rest);
            let is_transactional_data = batch.get(22).is_some_and(|bits| bits & 0x30 == 0x10);
            let id = is_transactional_data.then(|| identify(batch));
            match id.filter(|id| !state.committed.contains(id)) {
                None => out.put_i32(0),
                Some((producer, _)) if state.holders.values().any(|&holder| holder == producer) => {
                    out.put_i32(0);
                    batch = &[];
                }
                Some((producer, _)) => {
                    out.put_i32(1);
                    out.put_i64(producer);
                    out.put_slice(&batch[..8]);
                }
            }
            out.put_i32(batch.len() as i32);
            out.put_slice(batch);
        }
    }
    out
}

/// Cuts the last partitions off a response about one topic, which has one replica.
fn hide_partitions(response: &mut Vec<u8>, hidden: i32) {
    let mut rest = &response[16..];
    // The host; port and rack; the cluster's id; the controller.
    let _ =
        (string(&mut rest), rest.get_i32(), string(&mut rest), string(&mut rest), rest.get_i32());
    if hidden > 0 && rest.get_i32() == 1 {
        let _ = (rest.get_i16(), string(&mut rest), rest.get_u8());
        let (at, shown) = (response.len() - rest.len(), rest.get_i32() - hidden);
        response[at..at + 4].copy_from_slice(&shown.to_be_bytes());
        response.truncate(at + 4 + 26 * shown as usize);
    }
}

/// The producer and the checksum of a record batch.
fn identify(batch: &[u8]) -> (i64, u32) {
    ((&batch[43..]).get_i64(), (&batch[17..]).get_u32())
}

fn string(rest: &mut &[u8]) -> String {
    let length = rest.get_i16().max(0) as usize;
    String::from_utf8_lossy(rest.split_off(..length).unwrap()).into_owned()
}

fn blob<'a>(rest: &mut &'a [u8]) -> &'a [u8] {
    let length = rest.get_i32().max(0) as usize;
    rest.split_off(..length).unwrap()
}

fn receive(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut frame).map(|()| frame)
}

fn send(stream: &mut TcpStream, frame: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat())
}
