//! An operator's commands, run beside the job at any time, and as unlucky as its processes.

use std::rc::Rc;

use tidelog::offline::{self, Sweep};
use tidelog::{ErrorKind, Result};

use super::{Site, Source, World};
use crate::dfs::Client;

pub async fn run_any(world: &World, site: &Rc<Site>, client: &Client) {
    let has_checkpoint = !site.history.borrow().promised().is_empty();
    let result = match world.rng().u8(..4) {
        0 if has_checkpoint => savepoint(world, site, client).await,
        1 if has_checkpoint => verify(world, site, client).await,
        _ => gc(world, site, client).await,
    };
    match result {
        // The job is being deleted, or there is none yet.
        Err(_) if site.claimed.get() => {}
        Err(cause) if !has_checkpoint && cause.kind() == ErrorKind::Invalid => {}
        Err(cause) => world.check_excused(site, &cause),
        Ok(()) => {}
    }
}

async fn gc(world: &World, site: &Site, client: &Client) -> Result<()> {
    let collected = offline::gc(client.at(site.directory), Sweep::Delete).await?;
    world.count("runs of gc", 1);
    world.count("objects collected by gc", collected.objects.len() as u64);
    Ok(())
}

async fn verify(world: &World, site: &Site, client: &Client) -> Result<()> {
    let damage = offline::verify(client.at(site.directory)).await?.damage;
    assert!(damage.is_empty() || site.claimed.get(), "verify finds damage: {damage:?}");
    world.count("runs of verify", 1);
    Ok(())
}

pub async fn savepoint(world: &World, site: &Rc<Site>, client: &Client) -> Result<()> {
    let (directory, promised) = (format!("saved-{}", client.id), site.history.borrow().promised());
    let saved =
        offline::savepoint(client.at(site.directory), client.at(&directory)).await?.checkpoint;
    if !site.claimed.get() {
        site.history.borrow_mut().read(saved, promised);
    }
    world.count("savepoints", 1);
    let source = Source { site: site.clone(), directory, saved: Some(saved), claim: false };
    world.savepoints.borrow_mut().push(source);
    Ok(())
}
