//! The server settings that a configuration file can change, and their defaults. The `freshet`
//! program parses the file, and passes the result to each node that it starts.

use std::time::Duration;

const INLINE_WRITE_BYTES_MAX: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub enable_feature_binlog: bool,
    pub enable_table_stream: bool,
    pub limits: ClientLimits,
    /// Whether MySQL clients must use TLS.
    pub require_secure_transport: bool,
    /// How long the label of a committed load is remembered, so that it cannot be reused.
    pub label_keep: Duration,
    /// How long a dropped database, table or partition can be recovered.
    pub recycle_bin_keep: Duration,
    /// A statement, a job's run or a load that takes longer is logged.
    pub slow_statement: Duration,
    /// A frontend saves its metadata as a snapshot after this many entries of the Raft log, once
    /// they are as large as its last snapshot.
    pub entries_per_snapshot: u64,
    /// The longest row of a loaded file, after decompression.
    pub load_row_bytes_max: usize,
    /// The limit on the heap. Work spills or fails in order to stay within it. `None` means 60% of
    /// the memory of the machine or container.
    pub mem_limit_bytes: Option<usize>,
    /// A query is distributed over the backends if it reads at least this many rows.
    pub distributed_rows_min: u64,
    /// A write whose fragments on one backend exceed this is staged as segment files, and not in
    /// the log. It also limits [`Self::inline_write_bytes_max`].
    pub logged_write_bytes_max: usize,
    /// The rows of one write that a backend holds in memory before it sorts them into files.
    pub write_buffer_bytes: usize,
    /// A tablet's small commits become a segment file once they hold this much.
    pub memtable_bytes: usize,
    /// How often a backend moves small commits into files, so that its log can be purged.
    pub checkpoint_interval: Duration,
    /// How often a backend looks for files to merge, and the leader for binlog records to purge.
    pub compaction_interval: Duration,
    /// Rows and records that no commit has touched for this long are compressed.
    pub compress_after: Duration,
    /// A backend that has been silent for this long has its replicas rebuilt elsewhere.
    pub backend_dead: Duration,
    /// How many missed tablet commits the feed keeps for one backend. Past this, the backend copies
    /// those tablets from its peers instead.
    pub feed_commits_max: usize,
    /// The memory in which a backend keeps applied writes that a peer may have missed.
    pub catch_up_bytes_max: usize,
    /// With less free disk space than this, a backend accepts no writes and no tablet copies.
    pub disk_reserve_bytes: usize,
    /// The pause between a backend's passes over its segment files, to verify their checksums.
    pub scrub_interval: Duration,
    /// How long running writes and loads may go on after SIGTERM.
    pub shutdown_grace: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            enable_feature_binlog: true,
            enable_table_stream: true,
            limits: ClientLimits::default(),
            require_secure_transport: false,
            label_keep: Duration::from_secs(3 * 24 * 3600),
            recycle_bin_keep: Duration::from_secs(24 * 3600),
            slow_statement: Duration::from_secs(5),
            entries_per_snapshot: 30_000,
            load_row_bytes_max: 16 << 20,
            mem_limit_bytes: None,
            distributed_rows_min: 100_000,
            logged_write_bytes_max: 1 << 20,
            write_buffer_bytes: 128 << 20,
            memtable_bytes: 16 << 20,
            checkpoint_interval: Duration::from_secs(30),
            compaction_interval: Duration::from_secs(5),
            compress_after: Duration::from_secs(600),
            backend_dead: Duration::from_secs(300),
            feed_commits_max: 50_000,
            catch_up_bytes_max: 128 << 20,
            disk_reserve_bytes: 256 << 20,
            scrub_interval: Duration::from_secs(600),
            shutdown_grace: Duration::from_secs(10),
        }
    }
}

impl Settings {
    /// A larger write is staged, and does not travel in the Raft log. Inline rows pass through the
    /// log and the memory of every frontend, so they get a fraction of what a backend would log.
    pub fn inline_write_bytes_max(&self) -> usize {
        INLINE_WRITE_BYTES_MAX.min(self.logged_write_bytes_max / 4)
    }
}

/// Limits on what a frontend accepts from its clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientLimits {
    /// The longest command or row.
    pub packet_bytes_max: usize,
    pub login_packet_bytes_max: usize,
    /// The deepest nesting of expressions and subqueries.
    pub nesting_max: usize,
    /// The most columns in a table.
    pub columns_max: usize,
    /// The most partitions in a table.
    pub partitions_max: usize,
    /// The most buckets in a partition.
    pub buckets_max: usize,
    pub connections_max: usize,
    pub login_timeout: Duration,
    /// How long a transaction may last before it must have committed.
    pub transaction_timeout: Duration,
    /// How long a statement or a job's run may take, unless its session sets another limit. Zero
    /// means no limit.
    pub query_timeout: Duration,
    /// How long a client may leave a reply unread, unless its session says otherwise.
    pub write_timeout: Duration,
}

impl ClientLimits {
    /// The highest `nesting_max` for which threads have enough stack.
    pub const NESTING_CEILING: usize = 500;
    /// The highest `partitions_max`. The metadata state machine checks this constant and not the
    /// setting, because frontends may differ in their settings and must agree on every commit.
    pub const PARTITIONS_CEILING: usize = 100_000;
}

impl Default for ClientLimits {
    fn default() -> Self {
        Self {
            packet_bytes_max: 64 << 20,
            login_packet_bytes_max: 16 << 10,
            nesting_max: 200,
            columns_max: 2048,
            partitions_max: 10_000,
            buckets_max: 1024,
            connections_max: 1024,
            login_timeout: Duration::from_secs(10),
            transaction_timeout: Duration::from_secs(3600),
            query_timeout: Duration::ZERO,
            write_timeout: Duration::from_secs(60),
        }
    }
}
