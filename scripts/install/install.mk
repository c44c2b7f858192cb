# make install, uninstall   with PREFIX and DESTDIR
# make dist, deb            into $(BUILD)/

PREFIX ?= /usr/local
VERSION := $(shell sed -n 's/^.define ACCEL_RELEASE "\(.*\)"/\1/p' config/base/basics.h)
# Through the environment, so that blanks and quotes in them do no harm.
export PREFIX DESTDIR

.PHONY: install uninstall dist deb
install: $(COMMANDS) $(HELPERS) $(LIBRARY)
	@scripts/install/files.sh install $(BUILD) $(VERSION)
	@printf '%s\n' $(FEATURES)

uninstall:
	@scripts/install/files.sh uninstall

dist:
	@mkdir -p $(BUILD)
	git archive --prefix=accel-$(VERSION)/ -o $(BUILD)/accel-$(VERSION).tar.gz HEAD

deb:
	@scripts/packages.sh install build mpi man deb
	@$(SUBMAKE) install PREFIX=/usr DESTDIR=$(BUILD)/deb/root
	@scripts/install/deb.sh $(BUILD) $(VERSION)
