//! A link as timely sees it: a stream that never fails.
//!
//! Timely panics on an error or a torn message. So it gets only whole messages, and when the link
//! is lost, the empty message with which a peer would have ended. The cause goes to the workers by
//! another way.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::sync::Arc;

use timely::communication::allocator::zero_copy::stream::Stream;
use timely::communication::networking::MessageHeader;

use super::link::{Control, Link, MAX_FRAME};

const LAST_MESSAGE: MessageHeader =
    MessageHeader { channel: 0, source: 0, target_lower: 0, target_upper: 0, length: 0, seqno: 0 };

pub(super) struct Channel {
    link: Arc<Link>,
    received: Vec<u8>,
    /// How much of that timely has read, and how much is whole messages.
    read: usize,
    whole: usize,
    has_last_message: bool,
    is_over: bool,
}

impl Channel {
    pub fn new(link: Arc<Link>) -> Self {
        let received = Vec::new();
        Self { link, received, read: 0, whole: 0, has_last_message: false, is_over: false }
    }

    fn receive(&mut self) -> io::Result<()> {
        self.received.drain(..self.whole);
        (self.read, self.whole) = (0, 0);
        let frame = self.link.receive(&mut self.received);
        self.is_over = matches!(frame, Err(_) | Ok(Some(Control::End(_))));
        if let Err(cause) = frame {
            self.link.failure.set(cause);
        }
        if self.is_over && !self.has_last_message {
            self.link.failure.set(self.link.lost("ended before the job did"));
            self.received.clear();
            LAST_MESSAGE.write_to(&mut self.received)?;
        }
        while !self.has_last_message
            && let Some(header) = MessageHeader::try_read(&self.received[self.whole..])
        {
            self.whole += header.required_bytes();
            self.has_last_message = header.length == 0;
        }
        Ok(())
    }
}

impl Read for Channel {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.read == self.whole && !self.is_over {
            self.receive()?;
        }
        let count = (&self.received[self.read..self.whole]).read(buffer)?;
        self.read += count;
        Ok(count)
    }
}

impl Write for Channel {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        bytes.chunks(MAX_FRAME).for_each(|chunk| self.link.send(chunk));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for Channel {
    fn try_clone(&self) -> io::Result<Self> {
        Ok(Self::new(self.link.clone()))
    }

    /// Timely only asks for blocking, which the socket is.
    fn set_nonblocking(&self, _: bool) -> io::Result<()> {
        Ok(())
    }

    fn shutdown(&self, _: Shutdown) -> io::Result<()> {
        self.link.end();
        Ok(())
    }
}
