//! The statements about jobs.

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobStatement {
    Create(CreateJob),
    Change {
        action: JobAction,
        name: String,
        if_exists: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobAction {
    Pause,
    Resume,
    Drop,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CreateJob {
    pub name: String,
    pub or_replace: bool,
    pub if_not_exists: bool,
    pub trigger: JobTrigger,
    /// The text that follows ON, as it was written.
    pub trigger_text: String,
    pub comment: String,
    /// The job's statements, as text that [`crate::parse_job_body`] accepts.
    pub body: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobTrigger {
    Streams(Vec<crate::QualifiedName>),
    At(String),
    Every(EveryClause),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EveryClause {
    /// The interval, which is above zero.
    pub seconds: i64,
    pub starts: Option<String>,
    pub ends: Option<String>,
}
