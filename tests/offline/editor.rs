//! Reading and writing savepoints with typed handles.

use tidelog::offline::{self, Editor};
use tidelog::state::KeyedState;
use tidelog::{ErrorKind, Result, Subtask};

use crate::bucket::Bucket;
use crate::failure;
use crate::fleet::{Fleet, contents_of, job};
use crate::workload::{Contents, OPERATOR};

#[tokio::test]
async fn a_repair_changes_only_what_it_touches() -> Result<()> {
    let (running, repaired) = (Bucket::new().at(), Bucket::new().at());
    let mut fleet = Fleet::with_history(job(&running)).await?;
    let mut editor = Editor::open(&running).await?;
    // The job goes on, and deletes the checkpoint that the editor started from.
    fleet.play(7..=7).await?;
    fleet.materialize().await?;
    fleet.play(8..=8).await?;
    fleet.close().await?;

    let mut expected = Contents::after(6);
    let backend = editor.backend::<str>(OPERATOR).await?;
    let totals = backend.value::<u64>("totals")?;
    assert_eq!(totals.get(&mut backend.key("user1"))?, expected.totals.remove("user1"));
    totals.clear(&mut backend.key("user1"))?;
    let mut keys = totals.keys(backend)?;
    while let Some((user, ())) = keys.next(backend)? {
        totals.update(&mut backend.key(&user), |cents| cents.unwrap() * 100)?;
    }
    expected.totals.values_mut().for_each(|total| *total *= 100);

    failure(editor.backend::<u64>(OPERATOR).await, ErrorKind::Invalid);
    let again = editor.backend::<str>(OPERATOR).await?;
    assert_eq!(totals.get(&mut again.key("user2"))?, Some(expected.totals["user2"]));
    assert_eq!(editor.save(&repaired).await?.checkpoint.id, 7);
    assert_eq!(contents_of(&repaired).await?, expected);
    assert_eq!(contents_of(&running).await?, Contents::after(8));
    Ok(())
}

#[tokio::test]
async fn a_backfill_larger_than_memory_starts_a_parallel_job() -> Result<()> {
    const KEYS: u64 = 5000;
    let (filled, trimmed) = (Bucket::new().at(), Bucket::new().at());
    let mut editor = Editor::with(None, |job| job.key_groups(8).memory(64 << 10)).await?;
    for operator in ["squares", "unwanted"] {
        let backend = editor.backend::<u64>(operator).await?;
        let square = backend.value::<u64>("square")?;
        (0..KEYS).try_for_each(|key| square.set(&mut backend.key(&key), &(key * key)))?;
    }
    assert_eq!(editor.save(&filled).await?.entries, 2 * KEYS);
    let editor = Editor::with(Some(filled), |job| job.drop_operator("unwanted")).await?;
    assert_eq!(editor.save(&trimmed).await?.entries, KEYS);
    assert_eq!(offline::inspect(&trimmed).await?.key_groups, 8);

    let job = job(Bucket::new().at()).start_from(trimmed).open().await?;
    let mut router = tidelog::Router::new(8, 2)?;
    for index in 0..2 {
        let mut backend =
            job.subtask_backend::<u64>("squares", Subtask { index, count: 2 }).await?;
        let square = backend.value::<u64>("square")?;
        for key in (0..KEYS).filter(|key| router.subtask(key).unwrap() == index) {
            assert_eq!(square.get(&mut backend.key(&key))?, Some(key * key));
        }
    }
    Ok(())
}
