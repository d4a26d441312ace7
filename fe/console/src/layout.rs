//! Lays out the pipeline diagram: puts the vertices of a directed graph on a grid, in linear time.
//! Every edge leads to the right, except one that closes a cycle.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct GridCell {
    pub column: usize,
    pub row: usize,
}

/// Returns each vertex's cell. `successors[v]` lists the vertices that `v` has edges to.
pub fn place(successors: &[Vec<usize>]) -> Vec<GridCell> {
    let mut cells = vec![GridCell::default(); successors.len()];
    let mut is_source = vec![true; successors.len()];
    for vertex in successors.iter().flatten() {
        is_source[*vertex] = false;
    }
    let finished = assign_rows(successors, &is_source, &mut cells);
    let mut is_placed = vec![false; successors.len()];
    for &vertex in finished.iter().rev() {
        is_placed[vertex] = true;
        for &next in successors[vertex].iter().filter(|next| !is_placed[**next]) {
            cells[next].column = cells[next].column.max(cells[vertex].column + 1);
        }
    }
    // A table that a job only reads for lookups is drawn beside that job.
    for vertex in (0..successors.len()).filter(|vertex| is_source[*vertex]) {
        let nearest = successors[vertex].iter().map(|next| cells[*next].column);
        cells[vertex].column = nearest.min().map_or(0, |column| column - 1);
    }
    cells
}

/// Runs a depth-first search, and gives a new row to each path that it follows to an end. Returns
/// the vertices in post-order.
fn assign_rows(
    successors: &[Vec<usize>],
    is_source: &[bool],
    cells: &mut [GridCell],
) -> Vec<usize> {
    let vertices = 0..successors.len();
    let sources = vertices.clone().filter(|vertex| is_source[*vertex]);
    let (mut is_seen, mut finished) = (vec![false; successors.len()], Vec::new());
    let mut row = 0;
    for start in sources.chain(vertices) {
        let mut path = Vec::new();
        let mut next = Some(start).filter(|start| !is_seen[*start]);
        let mut is_row_used = false;
        loop {
            if let Some(vertex) = next {
                (is_seen[vertex], cells[vertex].row, is_row_used) = (true, row, true);
                path.push((vertex, successors[vertex].iter()));
            }
            let Some((vertex, rest)) = path.last_mut() else {
                break;
            };
            next = rest.find(|next| !is_seen[**next]).copied();
            if next.is_none() {
                finished.push(*vertex);
                path.pop();
                row += usize::from(std::mem::take(&mut is_row_used));
            }
        }
    }
    finished
}
