//! The distributed file system: where it is, and requests to it.

mod client;
mod directory;
mod download;
pub(crate) mod location;
mod network;
mod retry;
mod store_client;
mod upload_timeout;

pub(crate) use client::{Dfs, Listed};
pub(crate) use download::Part;
pub(crate) use network::Network;
pub(crate) use retry::retry_while_unavailable;
pub(crate) use store_client::{Created, StoreClient};
