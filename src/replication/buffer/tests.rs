//! Tests that need private access: no caller can damage a batch, or see its memory.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use async_trait::async_trait;

use super::*;
use crate::format::{BatchBuilder, EpochHistory, Uuid};
use crate::storage::TopicIdPartition;

struct OneBatch(TopicIdPartition, Batch, AtomicUsize);

#[async_trait]
impl LogSource for OneBatch {
    fn partition(&self) -> &TopicIdPartition {
        &self.0
    }

    async fn view(&self) -> Result<LogView> {
        Ok(LogView::new(0..1, EpochHistory::new([(0, 0)])?))
    }

    async fn read(&self, _: i64, _: usize) -> Result<Page> {
        self.2.fetch_add(1, SeqCst);
        Ok(Page::new(vec![self.1.clone()], 1))
    }
}

/// A buffer that has read all of its source.
async fn filled() -> (ReadBuffer, Arc<OneBatch>) {
    let batch = BatchBuilder::new(0, 0)
        .record(1, None, Some(b"x"))
        .build()
        .unwrap();
    let partition = TopicIdPartition::new(Uuid::default(), "orders", 0).unwrap();
    let source = Arc::new(OneBatch(partition, batch, AtomicUsize::new(0)));
    let buffer = ReadBuffer::new(source.clone());
    buffer.set_capacity(1 << 20);
    buffer.read(Position::at(0), 1).await.unwrap();
    (buffer, source)
}

#[tokio::test]
async fn a_capacity_of_zero_frees_the_memory() {
    let (buffer, source) = filled().await;
    let view = source.view().await.unwrap();
    let memory = buffer.core.state.lock().pages.get(&view, 0, 1).unwrap().0[0].memory();
    assert!(memory.upgrade().is_some());

    buffer.set_capacity(0);
    assert!(memory.upgrade().is_none());
    assert_eq!((buffer.coverage(), buffer.size()), (None, 0));
}

#[tokio::test]
async fn damaged_data_is_dropped_and_read_again_from_the_source() {
    let (buffer, source) = filled().await;
    buffer.core.state.lock().pages.damage();
    for _ in 0..2 {
        assert_eq!(
            buffer.read(Position::at(0), 1).await.unwrap().batches[0],
            source.1
        );
        assert_eq!(source.2.load(SeqCst), 2);
    }
}
