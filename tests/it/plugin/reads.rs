//! What Kafka waits for at a cold segment.

use super::*;
use crate::support::segments::LOG;
use crate::support::{ms, timed};

#[tokio::test(start_paused = true)]
async fn a_cold_fetch_takes_one_round_trip_at_the_start_of_the_log_and_two_elsewhere() {
    for (number, round_trips) in [(0, 1), (2, 2)] {
        let store = TestStore::default().with_first_byte(ms(30));
        let mut broker = Broker::start(&store, "a").await;
        let segment = broker.fill(3).await.remove(number);
        broker.restart(&store).await;
        settle().await;

        let (bytes, took) = timed(async {
            for index in [IndexType::Offset, IndexType::Timestamp] {
                broker.plugin.fetch_index(&segment, index).await?;
            }
            broker
                .plugin
                .fetch(&segment, 0, None)
                .await?
                .into_bytes()
                .await
        })
        .await;

        assert_eq!(
            bytes.unwrap(),
            joined(&batches(
                segment.start_offset()..segment.end_offset() + 1,
                ONE_EPOCH
            ))
        );
        assert_eq!((took, store.gets(LOG).len()), (ms(30) * round_trips, 1));
    }
}
