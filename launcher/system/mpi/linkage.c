/* Read by hand: loading libelf would cost every launch more than this check does. */
#include "launcher/system/mpi/linkage.h"

#include <elf.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "config/base/files.h"
#include "config/base/words.h"

enum { MOST_SEGMENTS = 64, MOST_ENTRIES = 256 };

static uint64_t file_offset(const Elf64_Phdr *segments, size_t count, uint64_t address) {
    for (size_t i = 0; i < count; i++)
        if (segments[i].p_type == PT_LOAD && address - segments[i].p_vaddr < segments[i].p_filesz)
            return address - segments[i].p_vaddr + segments[i].p_offset;
    return 0;
}

/* Every member of MPICH's family has version 12, and Cray names its library after the compiler. */
static enum mpi_family family_of(const char *library) {
    if (starts_with(library, "libmpi_") && ends_with(library, ".so.12"))
        return MPI_OF_CRAY;
    if (starts_with(library, "libmpich") || starts_with(library, "libmpi_abi.") ||
        (starts_with(library, "libmpi") && ends_with(library, ".so.12")))
        return MPI_OF_MPICH;
    return starts_with(library, "libmpi.") || starts_with(library, "libmpi_") ? MPI_OF_OPEN_MPI
                                                                              : NO_MPI;
}

static enum mpi_family needed_mpi(int fd, const Elf64_Phdr *segments, size_t count,
                                  const Elf64_Phdr *dynamic) {
    Elf64_Dyn entries[MOST_ENTRIES] = {{0}};
    if (file_read_at(fd, entries, min_u64(dynamic->p_filesz, sizeof entries), dynamic->p_offset) <
        0)
        return NO_MPI;
    uint64_t strings = 0;
    for (size_t i = 0; i < MOST_ENTRIES; i++)
        if (entries[i].d_tag == DT_STRTAB)
            strings = file_offset(segments, count, entries[i].d_un.d_ptr);
    enum mpi_family family = NO_MPI;
    for (size_t i = 0; i < MOST_ENTRIES; i++) {
        char name[64] = "";
        if (entries[i].d_tag == DT_NEEDED &&
            pread(fd, name, sizeof name - 1, (off_t)(strings + entries[i].d_un.d_val)) > 0)
            family = family_of(name) > family ? family_of(name) : family;
    }
    return family;
}

enum mpi_family program_linked_mpi(const char *path) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    Elf64_Ehdr header;
    Elf64_Phdr segments[MOST_SEGMENTS];
    bool readable =
        fd >= 0 && file_read_at(fd, &header, sizeof header, 0) == 0 &&
        memcmp(header.e_ident, ELFMAG, SELFMAG) == 0 && header.e_ident[EI_CLASS] == ELFCLASS64 &&
        header.e_phnum <= MOST_SEGMENTS &&
        file_read_at(fd, segments, header.e_phnum * sizeof *segments, header.e_phoff) == 0;
    enum mpi_family family = NO_MPI;
    for (size_t i = 0; readable && i < header.e_phnum; i++)
        if (segments[i].p_type == PT_DYNAMIC)
            family = needed_mpi(fd, segments, header.e_phnum, &segments[i]);
    close_fd(&fd);
    return family;
}
