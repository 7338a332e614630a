//! All times here are on tokio's paused clock, which misses the last 2 ms of each pause.

use futures::future::try_join_all;
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use rand::SeedableRng;
use tokio::time::timeout;

use super::*;

/// No time to first byte, so that nothing is random, and a second for each KiB.
fn narrow() -> Storage {
    let model =
        Model { put_ms: 0.0, get_ms: 0.0, mib_per_s: 1.0 / 1024.0, lanes: Semaphore::new(LANES) };
    Storage::new(Arc::new(InMemory::new()), Some(model))
}

async fn put(storage: &Storage, kib: usize) -> Result<PutResult> {
    storage.put(&"object".into(), vec![0; kib << 10].into()).await
}

async fn seconds<T>(request: impl Future<Output = Result<T>>) -> f64 {
    let start = Instant::now();
    request.await.unwrap();
    start.elapsed().as_secs_f64().round()
}

#[test]
fn latency_is_log_normal_with_stragglers() {
    let mut random = rand::rngs::StdRng::seed_from_u64(1);
    let mut draws: Vec<_> = (0..100_000).map(|_| latency(30.0, &mut random)).collect();
    draws.sort();
    // The median, one deviation above it, and the stragglers' median.
    for (rank, ms) in [(49_500, 30.0), (83_293, 30.0 * 0.3f64.exp()), (99_500, 150.0)] {
        let ratio = draws[rank].as_secs_f64() * 1e3 / ms;
        assert!((0.96..1.04).contains(&ratio), "rank {rank} is {:?}", draws[rank]);
    }
}

#[tokio::test(start_paused = true)]
async fn reads_wait_for_a_first_byte_and_deletes_do_not() {
    let model = Model { put_ms: 0.0, get_ms: 1e6, ..Profile::S3.model().unwrap() };
    let storage = Storage::new(Arc::new(InMemory::new()), Some(model));
    let path = "object".into();
    assert!(seconds(storage.list(None).count().map(Ok)).await > 0.0);
    assert_eq!(seconds(put(&storage, 1)).await, 0.0);
    assert!(seconds(storage.head(&path)).await > 0.0);
    assert!(seconds(storage.list_with_delimiter(None)).await > 0.0);
    assert_eq!(seconds(storage.delete(&path)).await, 0.0);
}

#[tokio::test(start_paused = true)]
async fn a_request_pays_for_its_own_bytes() {
    let (storage, path) = (narrow(), "object".into());
    assert_eq!(seconds(put(&storage, 8)).await, 8.0);
    assert_eq!(seconds(storage.get(&path)).await, 8.0);
    assert_eq!(seconds(storage.get_range(&path, 1024..3072)).await, 2.0);
    assert_eq!(seconds(storage.head(&path)).await, 0.0);
    assert_eq!(storage.traffic(), Traffic { puts: 1, bytes_put: 8 << 10, gets: 3 });
}

#[tokio::test(start_paused = true)]
async fn sixteen_requests_move_data_at_once() {
    let storage = narrow();
    let puts = |count| try_join_all((0..count).map(|_| put(&storage, 1)));
    assert_eq!(seconds(puts(16)).await, 1.0);
    assert_eq!(seconds(puts(17)).await, 2.0);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_put_counts_and_stores_nothing() {
    let storage = narrow();
    timeout(Duration::from_secs(3), put(&storage, 4)).await.unwrap_err();
    assert_eq!(storage.traffic(), Traffic { puts: 1, bytes_put: 4 << 10, ..Traffic::default() });
    assert_eq!(storage.list(None).count().await, 0);
}

#[tokio::test]
async fn pages_and_parts_count_as_requests_on_a_real_store() {
    let storage = Storage::real(Arc::new(InMemory::new()));
    for name in 0..PAGE {
        storage.put(&name.to_string().into(), "x".into()).await.unwrap();
    }
    let before = storage.traffic();
    let mut upload = storage.put_multipart(&"parts".into()).await.unwrap();
    upload.put_part("abc".into()).await.unwrap();
    upload.complete().await.unwrap();
    assert_eq!(storage.list(None).count().await, PAGE + 1);
    assert_eq!(storage.traffic() - before, Traffic { puts: 3, bytes_put: 3, gets: 2 });
}
