#pragma once

/* Of several that a program's libraries suggest, the later one holds. */
enum mpi_family {
    NO_MPI,
    MPI_OF_OPEN_MPI,
    MPI_OF_MPICH, /* also Intel MPI and MVAPICH */
    MPI_OF_CRAY,  /* an MPICH that finds its peers only through Cray's own starters */
};

/* The MPI that a 64-bit ELF program names among its libraries. Any other file has none. */
enum mpi_family program_linked_mpi(const char *path);
