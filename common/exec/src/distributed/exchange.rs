//! Carries the rows of one stage to the next.
//!
//! datafusion-distributed's own transport cannot tell a producer that died from one that finished.
//! Here a stream ends with its row count, and a stream that ends without it is an error. Each
//! stream is a separate gRPC call, so a slow reader holds back only its own rows.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use async_trait::async_trait;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion_distributed::grpc::{BoxCloneSyncChannel, create_worker_client};
use datafusion_distributed::{
    CoordinatorToWorkerMsg, ExecuteTaskRequest, GetWorkerInfoRequest, GetWorkerInfoResponse,
    MaybeEncoded, ProducerHead, SetPlanRequest, TaskKey, Worker, WorkerChannel,
    WorkerToCoordinatorMsg,
};
use freshet_functions::external;
use freshet_proto::exchange_part::Part;
use freshet_proto::exchange_request::Distribution;
use freshet_proto::stages_client::StagesClient;
use freshet_proto::{ExchangePart, ExchangeRequest};
use freshet_rpc::{MESSAGE_BYTES_MAX, decode_batch, encode_batch, error_from};
use freshet_types::{Error, error};
use futures::future::{BoxFuture, try_join_all};
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tonic::codegen::http::HeaderMap;

use crate::known_error;
use crate::runtime::{execution_of, threads};
use crate::stream::{RowStream, batch_size};

type ExchangeParts = BoxStream<'static, Result<ExchangePart, Error>>;

/// Runs one output stream of a task on the producing backend, and returns the messages to send.
pub(super) async fn send(worker: Worker, request: ExchangeRequest) -> Result<ExchangeParts, Error> {
    let request = ExecuteTaskRequest {
        task_key: TaskKey {
            query_id: request.query.to_vec().try_into().map_err(Error::internal)?,
            stage_id: request.stage as usize,
            task_number: request.task as usize,
        },
        target_partition_start: request.stream as usize,
        target_partition_end: request.stream as usize + 1,
        producer_head: match request.distribution {
            None => ProducerHead::None,
            Some(Distribution::Partitioning(bytes)) => ProducerHead::RepartitionExec {
                partitioning: MaybeEncoded::Encoded(bytes.into()),
            },
            Some(Distribution::BroadcastStreams(count)) => ProducerHead::BroadcastExec {
                output_partitions: count as usize,
            },
        },
    };
    let started = threads::spawn(async move { worker.execute_task(request).await });
    let (mut streams, context) = started.await.map_err(sent_error)?;
    let parts = encode(streams.remove(0).boxed());
    Ok(threads::produce(execution_of(&context), parts)
        .map_err(sent_error)
        .boxed())
}

/// Converts an error for the consumer. One that is not known to be the query's own fault becomes
/// `Unavailable`, since it may not recur on another node.
fn sent_error(cause: DataFusionError) -> Error {
    known_error(&cause).unwrap_or_else(|| error!(Unavailable, "{}", cause.find_root()))
}

fn encode(rows: RowStream) -> impl Stream<Item = Result<ExchangePart>> {
    stream::try_unfold(Some((rows, 0)), async |state| {
        let Some((mut rows, count)) = state else {
            return Ok(None);
        };
        let (part, state) = match rows.try_next().await? {
            Some(batch) => (
                Part::Batch(encode_batch(&compacted(&batch)?)),
                Some((rows, count + batch.num_rows() as u64)),
            ),
            None => (Part::TotalRows(count), None),
        };
        Ok(Some((ExchangePart { part: Some(part) }, state)))
    })
}

/// Compacts string view columns, which would otherwise be sent with all the buffers that they point
/// into.
fn compacted(batch: &RecordBatch) -> Result<RecordBatch> {
    let compact = |column: &ArrayRef| match column.as_string_view_opt() {
        Some(views) => Arc::new(views.gc()) as ArrayRef,
        None => column.clone(),
    };
    let columns = batch.columns().iter().map(compact).collect();
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(
        batch.schema(),
        columns,
        &options,
    )?)
}

fn decode(parts: ExchangeParts) -> RowStream {
    let batches = stream::try_unfold((parts, 0), async |(mut parts, count)| {
        match parts.try_next().await?.and_then(|message| message.part) {
            Some(Part::Batch(batch)) => {
                let batch = decode_batch(batch)?;
                let count = count + batch.num_rows() as u64;
                Ok(Some((batch, (parts, count))))
            }
            Some(Part::TotalRows(total)) if total == count => Ok(None),
            _ => Err(error!(
                Unavailable,
                "the rows of a stage were cut short after {count}"
            )),
        }
    });
    batches.map_err(external).fuse().boxed()
}

/// The consumer's connection to a backend that runs a stage.
pub(super) struct WorkerClient {
    pub name: String,
    pub channel: BoxCloneSyncChannel,
}

#[async_trait]
impl WorkerChannel for WorkerClient {
    async fn execute_task(
        &mut self,
        _: HeaderMap,
        request: ExecuteTaskRequest,
        _: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<Vec<RowStream>> {
        let distribution = match request.producer_head {
            ProducerHead::None => None,
            ProducerHead::RepartitionExec { partitioning } => Some(Distribution::Partitioning(
                partitioning.encode(context)?.into(),
            )),
            ProducerHead::BroadcastExec { output_partitions } => {
                Some(Distribution::BroadcastStreams(output_partitions as u64))
            }
        };
        let key = request.task_key;
        let streams = request.target_partition_start..request.target_partition_end;
        let calls = streams.map(|stream| {
            let request = ExchangeRequest {
                query: key.query_id.as_bytes().to_vec().into(),
                stage: key.stage_id as u64,
                task: key.task_number as u64,
                stream: stream as u64,
                distribution: distribution.clone(),
            };
            receive(self.name.clone(), self.channel.clone(), request)
        });
        let streams = try_join_all(calls.collect::<Vec<_>>()).await?;
        Ok(streams
            .into_iter()
            .map(|rows| batch_size::metered(rows, context))
            .collect())
    }

    async fn coordinator_channel(
        &mut self,
        headers: HeaderMap,
        plan: SetPlanRequest,
        messages: BoxStream<'static, CoordinatorToWorkerMsg>,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<WorkerToCoordinatorMsg>>> {
        let mut worker = create_worker_client(self.channel.clone());
        worker
            .coordinator_channel(headers, plan, messages, metrics, context)
            .await
    }

    async fn get_worker_info(
        &mut self,
        request: GetWorkerInfoRequest,
    ) -> Result<GetWorkerInfoResponse> {
        create_worker_client(self.channel.clone())
            .get_worker_info(request)
            .await
    }
}

fn receive(
    name: String,
    channel: BoxCloneSyncChannel,
    request: ExchangeRequest,
) -> BoxFuture<'static, Result<RowStream>> {
    Box::pin(async move {
        let mut client = StagesClient::new(channel).max_decoding_message_size(MESSAGE_BYTES_MAX);
        let reply = client.exchange(request).await;
        let parts = reply
            .map_err(|status| external(error_from(&name, &status)))?
            .into_inner();
        Ok(decode(
            parts
                .map_err(move |status| error_from(&name, &status))
                .boxed(),
        ))
    })
}

#[cfg(test)]
mod tests {
    use arrow::array::Int32Array;
    use futures::executor::block_on;

    use super::*;

    #[test]
    fn a_stream_that_lacks_any_message_fails() {
        let batch = |values: Vec<i32>| {
            let column = Arc::new(Int32Array::from(values)) as ArrayRef;
            RecordBatch::try_from_iter([("n", column)]).unwrap()
        };
        let batches = vec![batch(vec![1, 2]), batch(vec![3])];
        let rows = stream::iter(batches.clone()).map(Ok).boxed();
        let sent: Vec<_> = block_on(encode(rows).try_collect()).unwrap();
        let received = |parts: Vec<ExchangePart>| {
            block_on(decode(stream::iter(parts).map(Ok).boxed()).try_collect::<Vec<_>>())
        };
        assert_eq!(received(sent.clone()).unwrap(), batches);
        for lost in 0..sent.len() {
            let mut parts = sent.clone();
            parts.remove(lost);
            let cause = known_error(&received(parts).unwrap_err()).unwrap();
            assert!(cause.message.contains("cut short"), "{cause}");
        }
    }
}
