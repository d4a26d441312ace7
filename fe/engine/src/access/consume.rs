//! Who may move a stream's offset.
//!
//! Consuming takes the changes away from the stream's real consumer, so a grant to read a whole
//! database is not enough.

use freshet_meta::{Job, MetaState, Stream};
use freshet_types::access::{GrantLevel, Privilege};
use freshet_types::{ClusterVersion, Result, bail};

use super::privileges::AccountPrivileges;

/// Checks that the account may consume a stream that the statement is already allowed to read.
///
/// It checks the statement's own account, also behind a view. A view lends its definer's right to
/// read, and no more: otherwise any reader of an administrator's view could drain the stream.
pub fn authorize_consume(
    state: &MetaState,
    privileges: &AccountPrivileges,
    job: Option<&Job>,
    stream: &Stream,
) -> Result<()> {
    // A job keeps the rule of the cluster version at which it was created, so that an upgrade does
    // not stop any job.
    let version = match job {
        Some(job) => job.cluster_version,
        None => state.cluster_version(),
    };
    let database = state.database_name(stream.database)?;
    let level = GrantLevel::Object(database.to_owned(), stream.name.clone());
    let account = privileges.account();
    let may_consume = account.has_privilege_at(Privilege::Select, &level)
        || account.has_privilege(Privilege::Load, &level);
    if version >= ClusterVersion::V2 && !may_consume {
        bail!(
            PrivilegeDenied,
            "Access denied: to consume stream {level}, account {} needs SELECT_PRIV on the stream \
             by name, or LOAD_PRIV at a level that covers it",
            account.name
        );
    }
    Ok(())
}
